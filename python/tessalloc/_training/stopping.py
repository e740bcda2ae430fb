"""Ends a process of the job that `tessalloc fit` measures.

Note [Stopping a job]
A process that has been measured says so with a file, and waits. The supervisor lets files that are
being written come to rest, and freezes whatever waits for that process, so that none of those takes
its end for a success. Then the process raises SystemExit. Its files are closed and its `finally`
blocks run as after Ctrl-C, but a handler that saves a checkpoint on KeyboardInterrupt does not.
"""

import contextlib
import functools
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from tessalloc._native import core
from tessalloc._os import process_tree
from tessalloc._support import threads
from tessalloc._training import progress

WORKING, WAITING, GO = "working", "waiting", "go"  # files, of which the first two end in a pid
STOP_SIGNAL = "SIGURG"  # which a process without a handler ignores
ENOUGH_STEPS, NO_STEP, ASKED = "steps", "no step", "asked"
CALLS_PER_STEP = 8  # where no step is seen; a pass may be only one token
_STATUS = 130  # a shell's after Ctrl-C
_SECONDS_OF_SAMENESS, _SECONDS_FOR_SUPERVISOR = 30, 900
_MOST_EXITS = 3


class Stopper:
    def __init__(self, steps: int, folder: Path) -> None:
        self._steps, self._folder = steps, folder
        self.steps_seen = 0
        self.before_stop: Callable[[str], object] = str  # which is given the reason
        self._calls: Counter[str] = Counter()  # since the last step
        self._has_seen_calls = False
        self._pid: int | None = None  # that has been announced
        self._reason: str | None = None
        self._exits = 0
        progress.step_listeners.append(self._count_step)
        process_tree.call_on(STOP_SIGNAL, self._on_signal)

    def announce(self) -> None:
        """This process does the job's work, and is no mere launcher."""
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self._mark(WORKING)

    def count(self, kind: str) -> None:
        """Call it before each pass, or whatever else a step has few of."""
        self.announce()
        self._has_seen_calls = True
        self._calls[kind] += 1
        if self._reason or self._calls[kind] > CALLS_PER_STEP * self._steps:
            self._stop(NO_STEP)

    def _count_step(self) -> None:
        self.announce()
        self._has_seen_calls = True
        self._calls.clear()
        self.steps_seen += 1
        if self._reason or self.steps_seen >= self._steps:
            self._stop(ENOUGH_STEPS)

    def watch_requests(self, figures: Callable[[], tuple[int, int]]) -> None:
        """For a loop of plain tensor operations, which calls nothing that can be counted.
        `figures` gives the number of allocations and their peak."""
        self.announce()
        threads.start_unseen(self._await_sameness, figures)

    def _await_sameness(self, figures: Callable[[], tuple[int, int]]) -> None:
        seconds, before = 0, (0, 0)
        while seconds < _SECONDS_OF_SAMENESS:
            time.sleep(1)
            if self._has_seen_calls:
                return
            now = figures()
            seconds = 0 if now[1] > before[1] else seconds + (now[0] != before[0])
            before = now
        self._reason = NO_STEP
        process_tree.send([process_tree.Process()], STOP_SIGNAL)

    def _mark(self, state: str) -> None:
        with contextlib.suppress(OSError):  # the supervisor has gone
            (self._folder / f"{state}.{os.getpid()}").touch()

    def _on_signal(self) -> None:
        if not self._exits and (self._reason or (self._folder / GO).exists()):
            self._stop(ASKED)

    def _stop(self, reason: str) -> NoReturn:
        is_main = threading.current_thread() is threading.main_thread()
        self._exits += is_main
        self._reason = self._reason or reason
        self.before_stop(self._reason)
        self._mark(WAITING)
        deadline = time.monotonic() + _SECONDS_FOR_SUPERVISOR
        while self._folder.exists() and not (self._folder / GO).exists():
            time.sleep(0.02)
            if time.monotonic() > deadline:
                break
        if not is_main:  # which may be waiting for this thread's success
            process_tree.send([process_tree.Process()], STOP_SIGNAL)
            while not self._exits and time.monotonic() < deadline:
                time.sleep(0.02)
        elif self._exits > _MOST_EXITS:  # the script catches everything, so the supervisor ends it
            time.sleep(_SECONDS_FOR_SUPERVISOR)
        raise SystemExit(_STATUS)


@functools.cache
def stopper() -> Stopper:
    steps, _, folder = os.environ[core.FIT_VARIABLE].partition(":")
    return Stopper(int(steps), Path(folder))
