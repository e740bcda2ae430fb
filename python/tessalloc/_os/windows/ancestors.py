"""Who started a process. Both are a `psutil.Process`."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Any

import psutil

assert sys.platform == "win32"


def program_of(process: Any) -> Path:
    """In small letters."""
    return Path(os.path.normcase(process.exe()))


def _stands_in_for(parent: Any, child: Any) -> bool:
    if str(parent.pid) == os.environ.get("TESSALLOC_RUN"):
        return True
    with contextlib.suppress(psutil.Error, OSError):
        program, given, passed = program_of(parent), parent.cmdline()[1:], child.cmdline()[1:]
        if passed == given:
            return (program.parent.parent / "pyvenv.cfg").exists() and program != program_of(child)
        return passed[1:] == given and Path(passed[0].lower()).stem == program.stem
    return False


def starter_of(process: Any) -> Any:
    """Windows has no exec, so a program that Linux would replace stays as a parent.

    This looks past those: `tessalloc run`, a virtual environment's python.exe, and the .exe of a
    console script.
    """
    parent = process.parent()
    while parent and _stands_in_for(parent, process):
        process, parent = parent, parent.parent()
    return parent
