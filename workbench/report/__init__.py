"""What a run found: plain data in `data`, rendering above it, and the public classes on top. It needs no torch."""
