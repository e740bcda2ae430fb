"""The host's memory: jemalloc, and the watchdog."""

from tessalloc._aliases import submodule_getter

__getattr__ = submodule_getter(__name__)
