"""Puts PyTorch on Tessalloc. torch is imported only when one of these functions is called."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from tessalloc import _core, _shim
from tessalloc._core import TessallocError

_installed_settings: str | None = None


class Allocator:
    """What `torch.cuda.memory.change_current_allocator` takes."""

    def __init__(self, settings: str) -> None:
        self._settings = settings

    def allocator(self) -> Any:
        """Called by torch as it switches. Switching here first covers `torch.accelerator` too."""
        import torch

        _install(self._settings)
        return torch.cuda.memory._get_current_allocator().allocator()


def allocator(**settings: object) -> Allocator:
    """Tessalloc, for `torch.cuda.memory.change_current_allocator`."""
    text = _core.settings_text(settings)
    _shim.load()
    return Allocator(text)


def install(**settings: object) -> None:
    """Makes Tessalloc PyTorch's CUDA allocator. Call it before the first use of CUDA.

    `settings` override TESSALLOC_CONF key by key. Calling it again is harmless.
    """
    _install(_core.settings_text(settings))


def stats(device: int | None = None) -> dict[str, int]:
    """Tessalloc's own figures for a device, by default the current one."""
    if _installed_settings is None:
        raise TessallocError("Tessalloc is not installed; call tessalloc.install() first")
    import torch

    if device is None:
        device = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    core, out = _shim.load().tessalloc_torch_core(), _core.Stats()
    status = _core.library().tessalloc_get_stats(
        core, device, ctypes.byref(out), ctypes.sizeof(out)
    )
    _core.check(status)
    return out.figures()


def _install(settings: str) -> None:
    global _installed_settings
    if _installed_settings is not None and not settings:
        return
    shim = _shim.load()
    core = _core.create(settings)
    if shim.tessalloc_torch_install(core):
        if _installed_settings is None:
            _refuse_capture_early()
        _installed_settings = settings
        return
    _core.library().tessalloc_destroy(core)
    if _installed_settings is None:
        raise TessallocError(
            "it is too late to install Tessalloc: PyTorch has already set up its CUDA allocator. "
            "Call tessalloc.install() before the first use of CUDA, or start the script with "
            "`tessalloc run`"
        )
    if settings != _installed_settings:
        raise TessallocError(
            "it is too late to change Tessalloc's settings: CUDA is already in use. "
            "Pass them before its first use, or in TESSALLOC_CONF"
        )


def _refuse_capture_early() -> None:
    """The shim refuses too, but only after torch has switched streams and frozen the random
    number generator, which a script that falls back to eager mode would inherit."""
    import torch

    def refusing(method: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(method)
        def refuse(*_args: object, **_kwargs: object) -> None:
            raise NotImplementedError(
                "Tessalloc does not support CUDA graph capture yet. "
                "Turn that off, or run this job without Tessalloc."
            )

        return refuse

    for owner, name in ((torch.cuda.graph, "__enter__"), (torch.cuda.CUDAGraph, "capture_begin")):
        setattr(owner, name, refusing(getattr(owner, name)))
