"""Follows the start of a process that multiprocessing has spawned, as Windows does every worker.

Such a process imports the script and its modules anew, and then unpickles its dataset.
"""

import collections
import contextlib
import importlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from tessalloc._os import processes

FLAG = "--multiprocessing-fork"  # in the command line of each
_LONGEST_ERROR = 1000
# A module that cannot be loaded raises an ImportError, which has only the system's words.
_WORDS = (
    "paging file is too small",
    "not enough memory",
    "cannot allocate memory",
    "failed to map",
)

_machinery: Any = importlib.import_module("importlib._bootstrap")


def _size() -> int:
    with contextlib.suppress(OSError):  # out of descriptors
        return processes.anonymous_bytes()
    return 0


class _ImportMeter:
    """Adds up how far the process grows during its outermost imports. The script's own top level
    is none of them, so a dataset that it builds there is not counted."""

    def __init__(self, post: Callable[[], None]) -> None:
        self._post, self._load = post, _machinery._find_and_load
        self._lock = threading.Lock()
        self.costs: collections.Counter[str] = collections.Counter()  # by package
        self.current: tuple[str, int] | None = None  # the package, and the size before it
        _machinery._find_and_load = self._measure

    def _measure(self, name: str, *arguments: Any) -> Any:
        if name in sys.modules or not self._lock.acquire(blocking=False):
            return self._load(name, *arguments)
        try:
            _machinery._find_and_load = self._load  # so that nested imports gain no frames
            self.current = name.partition(".")[0], _size()
            self._post()
            return self._load(name, *arguments)
        finally:
            _machinery._find_and_load = self._measure
            current, self.current = self.current, None
            if current and current[1]:
                self.costs[current[0]] += max(0, _size() - current[1])
            self._lock.release()
            self._post()

    def stop(self) -> None:
        _machinery._find_and_load = self._load


class Start:
    def __init__(self, at_each_import: Callable[[], None], at_its_end: Callable[[], None]) -> None:
        import multiprocessing

        self._multiprocessing = multiprocessing
        self._born, self._parent = time.monotonic(), os.getppid()
        self._meter = _ImportMeter(at_each_import)
        # multiprocessing drops this stand-in just before it calls the process's target.
        self._mark = weakref.ref(multiprocessing.current_process(), lambda _: self._end(at_its_end))

    def _end(self, tell: Callable[[], None]) -> None:
        if not self._multiprocessing.current_process().daemon:
            self._meter.stop()  # it is a rank, and no loader's worker
        tell()

    def report(self) -> dict[str, Any]:
        costs = self._meter.costs.copy()
        return {
            "is_starting": self._multiprocessing.parent_process() is None,
            "born": self._born,
            "parent": self._parent,
            "imported_bytes": costs.total(),
            "largest_imports": dict(costs.most_common(1)),
            "importing": self._meter.current,
        }


def is_beginning() -> bool:
    """Whether this is such a process, and has yet to run its first line."""
    return FLAG in sys.orig_argv and "multiprocessing.spawn" not in sys.modules


def _means_no_memory(error: BaseException) -> bool:
    return (
        isinstance(error, MemoryError)
        or (isinstance(error, OSError) and processes.is_refusal_of_memory(error))
        or any(words in str(error).lower() for words in _WORDS)
    )


def fatal_error() -> dict[str, Any]:
    """At exit, the exception that has ended this process, if one has."""
    if (error := getattr(sys, "last_value", None)) is None:
        return {}
    text = " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":")
    return {
        "error": text[:_LONGEST_ERROR],
        "lacks_memory": _means_no_memory(error),
    }
