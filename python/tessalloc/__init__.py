"""A CUDA caching allocator that defragments by remapping idle pages, and tools for the host.

Each name is imported at its first use, so that loader workers and helper processes stay light.
"""

import importlib as _importlib
import os as _os_module
import sys as _sys
from typing import TYPE_CHECKING, Any

# These two have to see the import of torch, and how the process began.
from tessalloc.shared import loading as _loading
from tessalloc.shared import process as _process  # noqa: F401

if TYPE_CHECKING:
    from tessalloc import paddle as paddle
    from tessalloc import torch as torch
    from tessalloc._support.errors import TessallocError
    from tessalloc._training.budgets import configure
    from tessalloc._training.progress import epoch_end, phase, return_spilled, step_end
    from tessalloc.host.malloc import host_stats
    from tessalloc.shared.shared_list import SharedList
    from tessalloc.torch import install

__all__ = [
    "SharedList",
    "TessallocError",
    "configure",
    "epoch_end",
    "explain",
    "host_stats",
    "install",
    "phase",
    "return_spilled",
    "stats",
    "step_end",
]
_FRAMEWORKS = {"paddle": "tessalloc.paddle", "torch": "tessalloc.torch"}
_HOMES = {
    "SharedList": "tessalloc.shared.shared_list",
    "TessallocError": "tessalloc._support.errors",
    "configure": "tessalloc._training.budgets",
    "epoch_end": "tessalloc._training.progress",
    "host_stats": "tessalloc.host.malloc",
    "install": "tessalloc.torch",
    "phase": "tessalloc._training.progress",
    "return_spilled": "tessalloc._training.progress",
    "step_end": "tessalloc._training.progress",
}


def __getattr__(name: str) -> object:
    if name in _FRAMEWORKS:
        return _importlib.import_module(_FRAMEWORKS[name])
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found = globals()[name] = getattr(_importlib.import_module(_HOMES[name]), name)
    return found


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_FRAMEWORKS})


def _framework() -> Any:
    from tessalloc import paddle, torch

    is_paddles = paddle.is_in_use() or (not torch.is_installed() and "paddle" in _sys.modules)
    return paddle if is_paddles else torch


def stats(device: int | None = None) -> dict[str, int]:
    """Tessalloc's own figures for a device, by default the current one."""
    figures: dict[str, int] = _framework().stats(device)
    return figures


def explain(device: int | None = None) -> dict[str, Any]:
    """Who holds a device's memory now, by role, line and keeper. It prints as a few lines, and a
    notebook shows it as a table."""
    found: dict[str, Any] = _framework().explain(device)
    return found


_loading.allow_in_torch_load()
if "TESSALLOC_WATCHDOG" in _os_module.environ:
    _importlib.import_module("tessalloc.host.reporter").begin()
