"""`tessalloc run`: starts a program so that it, and every Python below it, gets Tessalloc."""

import ctypes
import os
import secrets
import shutil
import signal
import sys
from pathlib import Path
from typing import NoReturn

from tessalloc import _core


def _startup_folder() -> Path:
    return _core.packaged("_startup/sitecustomize.py").parent


def covers_children() -> bool:
    """Whether a Python started from here gets Tessalloc by itself."""
    return str(_startup_folder()) in os.environ.get("PYTHONPATH", "").split(os.pathsep)


def _prepend(variable: str, entry: object) -> None:
    inherited = os.environ.get(variable)
    others = (
        [path for path in inherited.split(os.pathsep) if path != str(entry)] if inherited else []
    )
    os.environ[variable] = os.pathsep.join([str(entry), *others])


def _preload(library: Path) -> None:
    if " " in str(library):  # which would split it in two
        _prepend("LD_LIBRARY_PATH", library.parent)
        _prepend("LD_PRELOAD", library.name)
    else:
        _prepend("LD_PRELOAD", library)


def _ask_to_record(path: Path) -> None:
    if path.is_dir() or not os.access(path.absolute().parent, os.W_OK):
        raise ValueError(f"--record: cannot write a file at {path}")
    # The number tells this run's files from those of an earlier one, which are replaced.
    os.environ["TESSALLOC_RECORD"] = f"{secrets.randbits(63) + 1}:{path.absolute()}"


def record_if_asked(core: ctypes.c_void_p) -> None:
    run, _, path = os.environ.get("TESSALLOC_RECORD", "").partition(":")
    if path:
        _core.check(_core.library().tessalloc_record(core, os.fsencode(path), int(run)))


def run(arguments: list[str], retry: bool = True, record: Path | None = None) -> NoReturn:
    """Becomes the program, so that its exit status and signals need no forwarding."""
    _core.settings_text({})  # a typo in TESSALLOC_CONF should not wait for `import torch`
    first = arguments[0]
    if first.startswith("-") and not first.startswith("-m"):
        raise ValueError(f"run takes SCRIPT or -m MODULE first, not {first}")
    command = [sys.executable, *arguments]
    if not first.startswith("-m") and not Path(first).exists():
        program = shutil.which(first)
        if program is None:
            raise ValueError(f"{first}: no such script or command")
        command = [program, *arguments[1:]]

    _prepend("PYTHONPATH", _startup_folder())
    if record is not None:
        _ask_to_record(record.expanduser())
    if retry:
        _preload(_core.packaged("lib/tessalloc/libtessalloc_retry.so"))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(command[0], command)
