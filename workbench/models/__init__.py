"""Loading a model, its generation settings, and the anatomy table that finds its weights."""
