"""Loading models, their tasks and inputs, and the anatomy table."""
