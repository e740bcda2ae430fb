"""Loads the library of torch_pluggable/, and links it to the installed torch."""

import ctypes
import functools
import os
from pathlib import Path

from tessalloc._adapters.torch import versions
from tessalloc._native import core
from tessalloc._support.errors import TessallocError
from tessalloc._support.package import packaged

FILE = "libtessalloc_pluggable.so"


def is_untested() -> bool:
    """Whether torch has to pass the self-check first."""
    import torch

    return torch.__version__.partition("+")[0] not in versions.PLUGGABLE


def path() -> Path:
    return packaged(f"lib/{FILE}")


@functools.cache
def load() -> ctypes.CDLL:
    """It changes nothing in torch yet."""
    import torch

    core.library()
    library = ctypes.CDLL(str(path()))
    library.tessalloc_pluggable_link.restype = ctypes.c_char_p
    library.tessalloc_torch_core.restype = ctypes.c_void_p
    if missing := library.tessalloc_pluggable_link(os.fsencode(torch._C.__file__)):
        raise TessallocError(
            f"this build of torch {torch.__version__} does not export {missing.decode()} as the "
            "pluggable route needs it"
        )
    return library


def allocator() -> ctypes.c_void_p:
    return ctypes.c_void_p(load().tessalloc_torch_core())
