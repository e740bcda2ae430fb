"""Keeps an old NCCL from registering mapped memory in a captured collective, in any framework.

NCCL registers the one mapping that holds a buffer's first byte. Before 2.28.3 it does not check
that the buffer ends there too, so peers run past the end of a tensor that spans several pages. Then
until 2.29.2 each rank skips such a buffer by itself, and the others wait for it for good.
"""

import ctypes
import os

from tessalloc._native import core
from tessalloc._os import libraries
from tessalloc._support import notices

_FIXED_IN = 22902  # as ncclGetVersion counts
_VARIABLE = "NCCL_GRAPH_REGISTER"


def loaded_version() -> int | None:
    """None if the process has not loaded NCCL yet, or has it linked into another library."""
    if (library := libraries.if_loaded("libnccl.so.2")) is None:
        return None
    version = ctypes.c_int()
    return None if library.ncclGetVersion(ctypes.byref(version)) else version.value


def protect_captured_collectives(settings: str) -> str:
    """Returns the settings to use. An NCCL of unknown version is taken for an old one."""
    if (loaded_version() or 0) >= _FIXED_IN or core.switches(settings).plain_segments:
        return settings
    chosen = os.environ.get(_VARIABLE, "").strip()
    if not chosen:
        os.environ[_VARIABLE] = "0"
    if chosen in ("", "0"):
        return settings
    notices.warn_once(
        f"with {_VARIABLE}={chosen}, NCCL before 2.29.2 cannot have mapped memory, so segments are "
        f"plain and cannot be defragmented. Unset {_VARIABLE}, or upgrade NCCL"
    )
    others = (each for each in settings.split(",") if each and not each.startswith("segments:"))
    return ",".join([*others, "segments:plain"])
