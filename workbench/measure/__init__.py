"""Timing, comparing answers, and the environment. Nothing here knows of any optimization."""
