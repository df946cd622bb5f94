"""Scripts that prepare data, record runs and start the benchmarks."""
