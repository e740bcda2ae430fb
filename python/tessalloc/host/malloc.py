"""Which malloc serves this process, and how it is made to give memory back."""

import ctypes
import functools
import time
from pathlib import Path
from typing import Any

from tessalloc import _core

PRELOAD = "lib/tessalloc/libtessalloc_jemalloc.so"
LATE = "lib/tessalloc/libtessalloc_late.so"
NOT_BUILT = (
    "this Tessalloc was built without jemalloc. Install it again with make and a network, or with "
    "the release archive in TESSALLOC_JEMALLOC_ARCHIVE"
)
_ALL_ARENAS = 4096
_PURGES_PER_TIME = 50  # so that a loader whose passes are tiny is not slowed

_late: Any = None
_next_purge = 0.0


class _SymbolInfo(ctypes.Structure):
    _fields_ = [("file", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3)]


class _GlibcFigures(ctypes.Structure):
    _fields_ = [
        ("before", ctypes.c_size_t * 8),
        ("free", ctypes.c_size_t),
        ("top", ctypes.c_size_t),
    ]


@functools.cache
def _process() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@functools.cache
def provider() -> str:
    """The file name of the library whose malloc this process uses."""
    info = _SymbolInfo()
    # Not by `malloc`: an executable that takes a function's address appears to define it.
    _process().dladdr(_process().posix_memalign, ctypes.byref(info))
    return Path((info.file or b"").decode(errors="replace")).name


def is_ours() -> bool:
    return provider() == Path(PRELOAD).name


def is_stock() -> bool:
    return provider().startswith(("libc.so", "libc-", "ld-musl"))


def is_foreign() -> bool:
    return not (is_ours() or is_stock())


def is_served() -> bool:
    """Whether one of our two jemallocs is loaded."""
    return is_ours() or _late is not None


def built(relative: str) -> Path | None:
    try:
        return _core.packaged(relative)
    except _core.TessallocError:
        return None


def load_late() -> None:
    global _late
    _late = _late or ctypes.CDLL(str(_core.packaged(LATE)))


def _control() -> Any:
    """The `mallctl` of our jemalloc, if one is loaded."""
    return _process().mallctl if is_ours() else _late and _late.tessalloc_je_mallctl


def purge() -> None:
    """Gives all free pages back now."""
    global _next_purge
    started = time.monotonic()
    if not (control := _control()) or started < _next_purge:
        return
    for name in ("thread.tcache.flush", f"arena.{_ALL_ARENAS}.purge"):
        control(name.encode(), None, None, None, ctypes.c_size_t(0))
    if _late and hasattr(_process(), "malloc_trim"):
        _process().malloc_trim(ctypes.c_size_t(0))
    _next_purge = started + _PURGES_PER_TIME * (time.monotonic() - started)


def _jemalloc_figures() -> tuple[int, int]:
    """The bytes that it has handed out, and those it holds."""
    if not (control := _control()):
        return 0, 0
    value, size = ctypes.c_uint64(), ctypes.c_size_t(8)
    control(b"epoch", None, None, ctypes.byref(value), size)  # refreshes the rest

    def read(name: bytes) -> int:
        control(name, ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
        return value.value

    return read(b"stats.allocated"), read(b"stats.resident")


def host_stats() -> dict[str, int]:
    """What Tessalloc's jemalloc has handed out in this process, and what any malloc that can be
    asked holds without use."""
    allocated, resident = _jemalloc_figures()
    slack = resident - allocated
    if is_stock() and hasattr(_process(), "mallinfo2"):
        _process().mallinfo2.restype = _GlibcFigures
        slack += _process().mallinfo2().free
    return {"jemalloc_bytes": allocated, "slack_bytes": slack}
