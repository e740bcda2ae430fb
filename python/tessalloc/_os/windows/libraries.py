"""DLLs, and the C runtime's malloc, which nothing replaces here."""

import ctypes
import functools
import sys
from pathlib import Path

from tessalloc._os.windows import kernel32

assert sys.platform == "win32"

SUFFIX = ".dll"

_find_module = kernel32.function(
    "GetModuleHandleW", ctypes.c_void_p, ctypes.c_wchar_p, raises=False
)


@functools.cache
def global_scope() -> ctypes.CDLL:
    """Windows has none. This is the C runtime."""
    return ctypes.CDLL(malloc_provider(), use_errno=True)


def load_globally(path: Path) -> ctypes.CDLL:
    raise OSError(f"{path}: on Windows, no library can stand in for the functions of another")


def if_loaded(name: str) -> ctypes.CDLL | None:
    handle = _find_module(name)
    return ctypes.CDLL(name, handle=handle) if handle else None


def malloc_provider() -> str:
    return "ucrtbase.dll"


def trim_stock_malloc() -> None:
    """Windows' heap gives free pages back by itself."""


def stock_malloc_free_bytes() -> int:
    """The C runtime does not tell."""
    return 0
