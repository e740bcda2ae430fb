"""Where the files of the installed package are."""

import os
import sys
from pathlib import Path

from tessalloc._support.errors import TessallocError


def packaged(relative: str) -> Path:
    """A file that the build put into the package, which an editable install spreads out."""
    for root in sys.modules["tessalloc"].__path__:
        if (path := Path(root, relative)).exists():
            return path
    raise TessallocError(f"{relative} is missing from the package; install it with `pip install`")


def startup_folder() -> Path:
    """With this on PYTHONPATH, a Python installs Tessalloc when it imports a framework."""
    return packaged("_startup/sitecustomize.py").parent


def covers_children() -> bool:
    """Whether a Python started from here gets Tessalloc by itself."""
    return str(startup_folder()) in os.environ.get("PYTHONPATH", "").split(os.pathsep)
