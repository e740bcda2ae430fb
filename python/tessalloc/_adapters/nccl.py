"""Keeps an old NCCL from registering mapped memory in a captured collective, in any framework.

NCCL registers the one mapping that holds a buffer's first byte. Before 2.28.3 it does not check
that the buffer ends there too, so peers run past the end of a tensor that spans several pages.
"""

import ctypes
import os

from tessalloc._native import core
from tessalloc._os import libraries
from tessalloc._support import notices

_FIXED_IN = 22803  # as ncclGetVersion counts
_VARIABLE = "NCCL_GRAPH_REGISTER"


def loaded_version() -> int | None:
    """None if the process has not loaded NCCL yet, or has it linked into another library."""
    if (library := libraries.if_loaded("libnccl.so.2")) is None:
        return None
    version = ctypes.c_int()
    return None if library.ncclGetVersion(ctypes.byref(version)) else version.value


def protect_captured_collectives(settings: str) -> None:
    """Call it before the first capture. An NCCL of unknown version is taken for an old one."""
    version = loaded_version()
    if (version or 0) >= _FIXED_IN or core.switches(settings).plain_segments:
        return
    chosen = os.environ.get(_VARIABLE, "").strip()
    if not chosen:
        os.environ[_VARIABLE] = "0"
    elif chosen != "0" and version is not None:
        notices.warn_once(
            f"with {_VARIABLE}={chosen}, NCCL before 2.28.3 runs past the end of a mapped tensor "
            f"in a captured collective. Unset {_VARIABLE}, upgrade NCCL, or set "
            "TESSALLOC_CONF=segments:plain"
        )
