"""Tells the watchdog what only this process knows. Its thread sleeps until it is asked."""

import contextlib
import gc
import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from tessalloc.host import malloc, sockets

VARIABLE = "TESSALLOC_WATCHDOG"
_CPU_SHARE = 0.002

_connection: socket.socket | None = None
_pulse: Callable[[], dict[str, float]] = dict


def _anonymous_bytes() -> int:
    _, resident, from_files, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - from_files) * os.sysconf("SC_PAGE_SIZE")


def _answer(connection: socket.socket, at_start: dict[str, int]) -> None:
    with contextlib.suppress(OSError):
        # A program that closes all its descriptors may use the number for something else.
        own = os.fstat(connection.fileno())
        due, heap = 0.0, {}
        while connection.recv_into(bytearray(1)) and os.path.samestat(
            own, os.fstat(connection.fileno())
        ):
            processes = sys.modules.get("multiprocessing")
            is_daemon = processes is not None and processes.current_process().daemon
            if time.monotonic() >= due:  # glibc walks its whole heap, with that locked
                before = time.thread_time()
                heap = malloc.host_stats()
                due = time.monotonic() + (time.thread_time() - before) / _CPU_SHARE
            figures = at_start | _pulse() | heap
            figures["is_worker"] = at_start["is_fork"] or is_daemon
            figures["uncollected"] = 0 if gc.isenabled() else gc.get_count()[0]
            connection.send(json.dumps(figures).encode(), socket.MSG_NOSIGNAL)


def _connect(is_fork: bool = True) -> None:
    global _connection
    if _connection:
        _connection.close()
    with contextlib.suppress(OSError, RuntimeError, KeyError):  # the job matters more
        _connection = sockets.new()
        _connection.setblocking(False)
        _connection.connect(sockets.address(os.environ[VARIABLE]))
        _connection.setblocking(True)
        at_start = {
            "is_fork": is_fork,
            "anonymous_at_start": _anonymous_bytes(),
            "uncollected_at_start": gc.get_count()[0],
        }
        threading.Thread(None, _answer, "tessalloc", (_connection, at_start), daemon=True).start()


def begin(pulse: Callable[[], dict[str, float]]) -> None:
    """Each report includes what `pulse` returns."""
    global _pulse
    _pulse = pulse
    _connect(is_fork=False)
    os.register_at_fork(after_in_child=_connect)
