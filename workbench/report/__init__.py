"""A run's records in words, tables and figures, with the public classes on top. It needs no torch."""
