"""One jagged operator beside its peers, for the Kernel tab and the benchmarks."""
