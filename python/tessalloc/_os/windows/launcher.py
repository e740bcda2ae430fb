"""Stands in for exec: runs a command in a job object, so that killing the launcher ends it."""

import _winapi
import contextlib
import ctypes
import functools
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from tessalloc._os.windows import companion, job_object, new_process, processes

assert sys.platform == "win32"

_PATIENCE_SECONDS = 3
_companions: list[companion.Companion] = []
_job = functools.cache(job_object.create)


def run_beside(name: str, work: Callable[[int], None], descriptors: set[int]) -> None:
    """Runs `work` in a new process that keeps only stderr and these handles, once `become` has
    started its command. `work` must be picklable, and is given the id of the command's process."""
    try:
        _companions.append(companion.Companion(name, work, _job(), descriptors))
    except OSError as error:  # the job matters more
        processes.write_to_stderr(f"tessalloc: warning: the watchdog cannot start: {error}\n")


def _word_for_cmd(word: str) -> str:
    if re.search(r'["%\r\n]', word):
        raise ValueError(
            f"{word!r} cannot be passed to a batch file, since cmd.exe would not read its quote, "
            "percent sign or line break as text"
        )
    return word if re.fullmatch(r"[\w.:\\/+@-]+", word) else f'"{word}"'


def _command_line(command: list[str]) -> str:
    if Path(command[0]).suffix.lower() not in (".bat", ".cmd"):
        return subprocess.list2cmdline(command)
    # cmd.exe has rules of its own, under which a bare & would start another command.
    shell = Path(os.environ["SYSTEMROOT"], "System32", "cmd.exe")
    words = map(_word_for_cmd, [str(Path(command[0]).absolute()), *command[1:]])
    return f'"{shell}" /d /v:off /s /c "{" ".join(words)}"'


def become(command: list[str]) -> NoReturn:
    """Runs the command, and ends as it does."""
    process, pid = new_process.start_in(_job(), _command_line(command))
    # The console sends these to the command as well, which decides what they mean.
    for key in (signal.SIGINT, signal.SIGBREAK):
        signal.signal(key, signal.SIG_IGN)
    for each in _companions:
        each.begin(pid)
    _winapi.WaitForSingleObject(process, _winapi.INFINITE)
    job_object.let_go(_job())
    for each in _companions:
        each.end(_PATIENCE_SECONDS)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    # As after exec, no exit handler runs. A crash has a status such as 0xC0000005.
    os._exit(ctypes.c_int(_winapi.GetExitCodeProcess(process)).value)
