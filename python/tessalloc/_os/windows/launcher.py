"""Stands in for exec: runs a command in a job object, so that killing the launcher ends it."""

import _winapi
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from tessalloc._os.windows import companion, job_object, kernel32, processes

assert sys.platform == "win32"

_PATIENCE_SECONDS = 3
_companions: list[companion.Companion] = []


def add_companion(name: str, work: Callable[[int], None], handles: set[int]) -> None:
    _companions.append(companion.Companion(name, work, handles))


def job_handle() -> int:
    """In a companion, the job object that holds the command."""
    return companion.inheritance().job


def _word_for_cmd(word: str) -> str:
    if re.search(r'["%\r\n]', word):
        raise ValueError(
            f"{word!r} cannot be passed to a batch file, since cmd.exe would not read its quote, "
            "percent sign or line break as text"
        )
    return word if re.fullmatch(r"[\w.:\\/+@-]+", word) else f'"{word}"'


def command_line(command: list[str]) -> str:
    if Path(command[0]).suffix.lower() not in (".bat", ".cmd"):
        return subprocess.list2cmdline(command)
    # cmd.exe has rules of its own, under which a bare & would start another command.
    shell = Path(os.environ["SYSTEMROOT"], "System32", "cmd.exe")
    words = map(_word_for_cmd, [str(Path(command[0]).absolute()), *command[1:]])
    return f'"{shell}" /d /v:off /s /c "{" ".join(words)}"'


def run(command: list[str]) -> int:
    """Returns the command's exit status."""
    job = job_object.JobObject()
    process, pid = job.start(command_line(command))
    # The console sends these to the command as well, which decides what they mean.
    for key in (signal.SIGINT, signal.SIGBREAK):
        signal.signal(key, signal.SIG_IGN)
    for each in _companions:
        try:
            each.start(job.handle.value or 0, pid)
        except OSError as error:  # the job matters more
            processes.write_to_stderr(f"tessalloc: warning: the watchdog cannot start: {error}\n")
    kernel32.wait_for(process, kernel32.INFINITE)
    job.let_go()
    for each in _companions:
        each.end(_PATIENCE_SECONDS)
    return _winapi.GetExitCodeProcess(process)
