"""Timing, parity and the environment. Nothing here knows of any optimization."""
