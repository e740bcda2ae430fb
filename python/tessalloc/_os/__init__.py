"""Every call that depends on the operating system. The rest of the package is portable.

`from tessalloc._os import processes` gives `linux/processes.py` or `windows/processes.py`. mypy
checks the callers against each, the second under `--platform win32`. A module of those folders
asserts its platform, which makes mypy skip it on the other.
"""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING

IS_WINDOWS = sys.platform == "win32"

if not TYPE_CHECKING:

    def __getattr__(name: str) -> ModuleType:
        home = f"{__name__}.{'windows' if IS_WINDOWS else 'linux'}.{name}"
        try:
            return importlib.import_module(home)
        except ModuleNotFoundError as error:
            if error.name != home:
                raise
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

elif sys.platform == "win32":
    from tessalloc._os.windows import ancestors as ancestors
    from tessalloc._os.windows import confinement as confinement
    from tessalloc._os.windows import launcher as launcher
    from tessalloc._os.windows import libraries as libraries
    from tessalloc._os.windows import limits as limits
    from tessalloc._os.windows import other_processes as other_processes
    from tessalloc._os.windows import own_memory as own_memory
    from tessalloc._os.windows import peak_counters as peak_counters
    from tessalloc._os.windows import processes as processes
    from tessalloc._os.windows import sealed_files as sealed_files
    from tessalloc._os.windows import sockets as sockets
else:
    from tessalloc._os.linux import ancestors as ancestors
    from tessalloc._os.linux import confinement as confinement
    from tessalloc._os.linux import launcher as launcher
    from tessalloc._os.linux import libraries as libraries
    from tessalloc._os.linux import limits as limits
    from tessalloc._os.linux import other_processes as other_processes
    from tessalloc._os.linux import own_memory as own_memory
    from tessalloc._os.linux import peak_counters as peak_counters
    from tessalloc._os.linux import processes as processes
    from tessalloc._os.linux import sealed_files as sealed_files
    from tessalloc._os.linux import sockets as sockets
