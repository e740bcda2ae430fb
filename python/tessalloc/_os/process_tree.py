"""Signals, and all processes below this one, for `tessalloc fit`. It runs only on Linux."""

import contextlib
import ctypes
import os
import re
import signal
from collections.abc import Callable, Iterable
from pathlib import Path

import psutil

Process = psutil.Process

_PR_SET_CHILD_SUBREAPER = 36
_SHELL = re.compile(r"((ba|da|z|k|c|tc|a|fi)?sh|busybox)")


def adopt_orphans() -> None:
    """So that a process which detaches itself stays below this one."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def call_on(name: str, handler: Callable[[], object]) -> None:
    with contextlib.suppress(ValueError):  # not on the main thread
        signal.signal(signal.Signals[name], lambda *_: handler())


def is_ignored(name: str) -> bool:
    return signal.getsignal(signal.Signals[name]) == signal.SIG_IGN


def living(processes: Iterable[psutil.Process]) -> set[psutil.Process]:
    found = set()
    for each in processes:
        with contextlib.suppress(psutil.Error):
            if each.is_running() and each.status() != psutil.STATUS_ZOMBIE:
                found.add(each)
    return found


def below(process: psutil.Process) -> set[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return living(process.children(recursive=True))
    return set()


def name_of(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.Error):
        return str(process.name())
    return ""


def is_shell(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(_SHELL.fullmatch(Path(process.exe()).name))
    return False


def send(processes: Iterable[psutil.Process], *names: str) -> None:
    for each in processes:
        with contextlib.suppress(psutil.Error):
            for name in names:
                each.send_signal(signal.Signals[name])


def interrupt(process: psutil.Process) -> None:
    """As Ctrl-C does. A shell would go on after that, if its command has ended in another way, and
    a command that it has put in the background ignores it."""
    with contextlib.suppress(OSError):
        status = Path(f"/proc/{process.pid}/status").read_text()
        mask = re.search(r"SigIgn:\s*(\w+)", status)
        ignores = mask and int(mask[1], 16) >> (signal.SIGINT - 1) & 1
        if is_shell(process):
            send([process], "SIGHUP", "SIGTERM")
        else:
            send([process], "SIGTERM" if ignores else "SIGINT")


def files_being_written(processes: Iterable[psutil.Process]) -> dict[str, int]:
    """The position in each, by path. Standard output and standard error are left out."""
    found = {}
    for each in processes:
        with contextlib.suppress(psutil.Error, OSError):
            for file in each.open_files():
                if file.fd > 2 and file.flags & (os.O_WRONLY | os.O_RDWR):
                    found[file.path] = file.position
    return found
