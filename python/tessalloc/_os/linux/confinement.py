"""Limits that a process sets on itself before it reads what it cannot trust."""

import math
import resource
import signal
import sys
import time
from pathlib import Path

assert sys.platform == "linux"

OUT_OF_TIME = -signal.SIGXCPU  # the exit status, as `subprocess` gives it


def _set(kind: int, limit: int) -> None:
    highest = resource.getrlimit(kind)[1]
    is_allowed = highest == resource.RLIM_INFINITY or limit < highest
    resource.setrlimit(kind, (limit if is_allowed else highest, highest))


def limit_memory(more_bytes: int) -> None:
    """Past that, Python raises MemoryError."""
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    _set(resource.RLIMIT_AS, pages * resource.getpagesize() + more_bytes)


def limit_time(more_seconds: float) -> None:
    """In place of any earlier limit. It counts CPU time, so a busy machine makes no difference."""
    signal.signal(signal.SIGXCPU, signal.SIG_DFL)
    _set(resource.RLIMIT_CPU, math.ceil(time.process_time() + more_seconds))
