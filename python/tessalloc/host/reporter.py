"""Tells the watchdog what only this process knows. Its thread sleeps until it is asked."""

import contextlib
import gc
import json
import os
import sys
import threading
import time
from collections.abc import Callable

from tessalloc._native.structs import SUMMARY_AUTO, Switches
from tessalloc._os import files, processes, sockets
from tessalloc.host import malloc

VARIABLE = "TESSALLOC_WATCHDOG"
RUN_VARIABLE = "TESSALLOC_RUN"  # the id of the process that `tessalloc run` became
QUESTION = b"?"
_CPU_SHARE = 0.002
_SUMMARY_SECONDS = 5

_connection: sockets.Socket | None = None
_pulse: Callable[[], dict[str, float]] = dict


def is_daemon() -> bool:
    """Whether multiprocessing started this process as a daemon, as a loader does its workers."""
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and bool(multiprocessing.current_process().daemon)


def _answer(connection: sockets.Socket, at_start: dict[str, int]) -> None:
    with contextlib.suppress(OSError):
        # A program that closes all its descriptors may use the number for something else.
        own = files.identity(connection.fileno())
        due, heap = 0.0, {}
        while connection.recv_into(bytearray(1)) and own == files.identity(connection.fileno()):
            if time.monotonic() >= due:  # glibc walks its whole heap, with that locked
                before = time.thread_time()
                heap = malloc.host_stats()
                due = time.monotonic() + (time.thread_time() - before) / _CPU_SHARE
            figures = at_start | _pulse() | heap
            figures["is_worker"] = at_start["is_fork"] or is_daemon()
            figures["uncollected"] = 0 if gc.isenabled() else gc.get_count()[0]
            sockets.send(connection, json.dumps(figures).encode())


def _connect(is_fork: bool = True) -> None:
    global _connection
    if _connection:
        _connection.close()
    with contextlib.suppress(OSError, RuntimeError, KeyError):  # the job matters more
        _connection = sockets.connect(os.environ[VARIABLE], waits=False)
        at_start = {
            "is_fork": is_fork,
            "anonymous_at_start": processes.anonymous_bytes(),
            "uncollected_at_start": gc.get_count()[0],
        }
        threading.Thread(None, _answer, "tessalloc", (_connection, at_start), daemon=True).start()


def begin(pulse: Callable[[], dict[str, float]]) -> None:
    """Each report includes what `pulse` returns."""
    global _pulse
    _pulse = pulse
    _connect(is_fork=False)
    processes.call_in_forked_child(_connect)


def is_summary_wanted(switches: Switches) -> bool:
    if switches.summary == SUMMARY_AUTO:
        return RUN_VARIABLE in os.environ and os.isatty(2)
    return bool(switches.summary)


def ask_for_summary(since: float) -> dict[str, int] | None:
    """The watchdog's figures, and whether another process has had them since that time.

    None if there is no watchdog.
    """
    with (
        contextlib.suppress(OSError, KeyError, ValueError),
        sockets.connect(os.environ[VARIABLE], waits=False) as connection,
    ):
        connection.settimeout(_SUMMARY_SECONDS)
        sockets.send(connection, json.dumps({"summary_since": since}).encode())
        while (answer := connection.recv(4096)) == QUESTION:
            pass
        return dict(json.loads(answer))
    return None
