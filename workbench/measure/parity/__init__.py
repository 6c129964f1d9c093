"""Whether a variant gives the original's outputs. `checker.py` has the protocol that the three checkers follow."""
