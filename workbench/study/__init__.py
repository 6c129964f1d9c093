"""Comparing variants of a model, and the report that comes of it."""
