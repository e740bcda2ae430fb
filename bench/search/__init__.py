"""The search for jobs on which Tessalloc loses to a stock mode. docs/benchmarks.md explains it."""
