"""Makes a CUDAPluggableAllocator of the core, and switches torch to it."""

import contextlib
import ctypes
import os
import re

import torch

from tessalloc._adapters.torch.pluggable import native, refusals, statistics
from tessalloc._native import core
from tessalloc._support import notices


def install(fresh: ctypes.c_void_p) -> bool:
    """Takes over that core, unless PyTorch has already set its allocator up."""
    library = native.load()
    if not (library.tessalloc_pluggable_is_current() or _switch(library)):
        return False
    return bool(library.tessalloc_pluggable_set_core(fresh))


def _address(function: object) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value  # type: ignore[arg-type]


def _switch(library: ctypes.CDLL) -> bool:
    if native.allocator():  # the program has since switched to one of its own
        return False
    _read_backend_setting()
    hooks = (library.tessalloc_pluggable_allocate, library.tessalloc_pluggable_free)
    allocator = torch._C._cuda_customAllocator(*map(_address, hooks))  # type: ignore[arg-type]
    allocator.set_reset_fn(_address(library.tessalloc_pluggable_empty_cache))  # type: ignore[attr-defined]
    try:
        torch._C._cuda_changeCurrentAllocator(allocator)
    except RuntimeError:
        return False
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(allocator))  # it is used while the process exits
    core.check(library.tessalloc_pluggable_adopt())
    if re.search(r"expandable_segments\s*:\s*True", _torchs_settings()):
        library.tessalloc_pluggable_map_graphs()
    statistics.serve()
    refusals.begin()
    for name in ("PYTORCH_NO_CUDA_MEMORY_CACHING", "TORCH_CUDA_SANITIZER"):
        if os.environ.get(name, "0") != "0":
            notices.warn_once(
                f"{name} does not work on the pluggable route. To debug with it, set "
                "TESSALLOC_CONF=device:off"
            )
    return True


def _torchs_settings() -> str:
    return os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")


def _read_backend_setting() -> None:
    """PyTorch reads its settings when it first needs them, and asserts that a `backend` among them
    names the current allocator. So they are read while that still holds."""
    text = _torchs_settings()
    if "backend" in text:
        newer = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
        with contextlib.suppress(RuntimeError, ValueError):  # PyTorch raises it again later
            (newer or torch.cuda.memory._set_allocator_settings)(text)
