"""What the tests and the benchmarks share: the real engines, and case folders."""
