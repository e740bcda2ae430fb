"""Starts the command of `tessalloc run`, and the watchdog beside it."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

assert sys.platform == "linux"


def become(command: list[str]) -> NoReturn:
    """Replaces this process, so that the exit status and signals need no forwarding."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvp(command[0], command)


def run_beside(name: str, work: Callable[[int], None], descriptors: set[int]) -> None:
    """Runs `work` in a copy of this process that keeps only stderr and these descriptors.

    `work` is given the id of the process in which `become` runs its command.
    The copy is out of reach of Ctrl-C, and is not our child, since a job may wait for all of those.
    """
    root = os.getpid()
    if middle := os.fork():
        with contextlib.suppress(ChildProcessError):  # SIGCHLD is ignored
            os.waitpid(middle, 0)
        return
    try:
        os.setsid()
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # it outlives a closed stderr
        if not os.fork():
            _close_all_but({2, *descriptors})
            with contextlib.suppress(OSError):
                Path("/proc/self/comm").write_text(name)
            work(root)
    finally:
        os._exit(0)


def _close_all_but(needed: set[int]) -> None:
    """Whoever waits for the end of one of the job's pipes must not wait for us."""
    for descriptor in {int(link.name) for link in Path("/proc/self/fd").iterdir()} - needed:
        with contextlib.suppress(OSError):
            os.close(descriptor)
