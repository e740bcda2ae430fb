"""Finds a Python in the job that has loaded a framework but not Tessalloc."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

import psutil

from tessalloc import _core
from tessalloc.host import reporter

_FRAMEWORK = re.compile(rb"/(libtorch_python|libpaddle)\.so")


def _cause(process: Any, startup: str) -> str | None:
    variables = process.environ()
    # Without ours, the job has cleared them all on purpose, or setproctitle has overwritten them.
    if reporter.VARIABLE not in variables:
        return None
    if startup not in variables.get("PYTHONPATH", "").split(os.pathsep):
        return "PYTHONPATH was replaced. Add to it instead, as in PYTHONPATH=src:$PYTHONPATH"
    for word in process.cmdline()[1:]:
        if not re.fullmatch(r"-[bBdEiIOPqsSuv]+m?", word):
            break
        if set(word) & set("EIS"):
            return f"Python was started with {word}, which skips Tessalloc's sitecustomize"
    return None


class Lookout:
    def __init__(self) -> None:
        self._startup = str(_core.packaged("_startup/sitecustomize.py").parent)
        self._has_spoken = False

    def warning(self, processes: list[Any]) -> str | None:
        """At most one in a job."""
        for process in [] if self._has_spoken else processes:
            with contextlib.suppress(psutil.Error, OSError):
                if not (cause := _cause(process, self._startup)):
                    continue
                maps = Path(f"/proc/{process.pid}/maps").read_bytes()
                if _FRAMEWORK.search(maps) and b"/libtessalloc.so" not in maps:
                    self._has_spoken = True
                    return (
                        f"process {process.pid} runs without Tessalloc, unless it calls "
                        f"tessalloc.install(): {cause}."
                    )
        return None
