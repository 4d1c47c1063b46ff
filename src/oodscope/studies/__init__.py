"""The demo, the benchmarks and the reproductions of papers."""
