"""What the tests and the benchmarks share: processes, mock engines, captures and reference models."""
