"""The optimizations, and what they share."""
