"""One jagged operator raced against its peers, for the Kernel tab and the benchmarks."""
