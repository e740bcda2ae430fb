"""The host's memory: jemalloc, and the watchdog."""
