"""Measures Tessalloc beside its peers. docs/benchmarks.md describes the suites."""
