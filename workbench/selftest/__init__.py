"""`workbench selftest`: every path on this machine, from configs alone."""
