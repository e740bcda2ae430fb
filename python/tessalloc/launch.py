"""`tessalloc run`: starts a program so that it, and every Python below it, gets Tessalloc."""

import os
import shutil
import signal
import sys
from pathlib import Path
from typing import NoReturn

from tessalloc import _core


def run(arguments: list[str]) -> NoReturn:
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

    startup = str(_core.packaged("_startup/sitecustomize.py").parent)
    inherited = os.environ.get("PYTHONPATH")
    paths = [path for path in inherited.split(os.pathsep) if path != startup] if inherited else []
    os.environ["PYTHONPATH"] = os.pathsep.join([startup, *paths])
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(command[0], command)
