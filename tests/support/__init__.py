"""Starting real processes, for the tests and the benchmarks alike."""
