"""Puts PyTorch on Tessalloc. torch is imported only when one of these functions is called."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from tessalloc import _core, _driver, _shim, launch, progress
from tessalloc._core import TessallocError
from tessalloc.host import malloc

_installed_settings: str | None = None  # of the allocator for GPUs
_host_is_installed = False


class Allocator:
    """What `torch.cuda.memory.change_current_allocator` takes."""

    def __init__(self, settings: str) -> None:
        self._settings = settings

    def allocator(self) -> Any:
        """Called by torch as it switches. Switching here first covers `torch.accelerator` too."""
        import torch

        _install_for_gpus(self._settings)
        _install_for_host(self._settings)
        return torch.cuda.memory._get_current_allocator().allocator()


def allocator(**settings: object) -> Allocator:
    """Tessalloc, for `torch.cuda.memory.change_current_allocator`."""
    text = _core.settings_text(settings)
    _shim.load()
    return Allocator(text)


def install(**settings: object) -> None:
    """Makes Tessalloc PyTorch's CUDA, pinned and CPU allocator. Call it before CUDA is used.

    `settings` override TESSALLOC_CONF key by key. Calling it again is harmless.
    """
    text = _core.settings_text(settings)
    if _host_is_installed and not text:  # and so an earlier device="off" stands
        return
    if _core.switches(text).device:
        _install_for_gpus_if_any(text)
    _install_for_host(text)


def is_installed() -> bool:
    return _installed_settings is not None


def stats(device: int | None = None) -> dict[str, int]:
    """Tessalloc's own figures for a device, by default the current one."""
    if _installed_settings is None:
        raise TessallocError("Tessalloc is not installed; call tessalloc.install() first")
    import torch

    if device is None:
        device = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return _core.stats(_shim.load().tessalloc_torch_core(), device)


def _warn_once(text: str) -> None:
    """For the whole job, whose workers and ranks would all say the same."""
    said = os.environ.get("TESSALLOC_SAID", "")
    if text not in said:
        os.environ["TESSALLOC_SAID"] = said + text
        print(f"tessalloc: warning: {text}", file=sys.stderr)


def _install_for_gpus_if_any(settings: str) -> None:
    refusal = _shim.refusal()
    import torch

    if refusal is None:
        _install_for_gpus(settings)
    elif torch.version.cuda is None:
        _warn_once("this torch has no CUDA, so only the host tools are on")
    elif _driver.has_gpu():
        raise TessallocError(f"{refusal}. For the host tools alone, set TESSALLOC_CONF=device:off")
    else:
        _warn_once(f"only the host tools are on: {refusal}")


def _install_for_host(settings: str) -> None:
    """The job is right without any of this, so a part that fails is only named."""
    global _host_is_installed
    if _host_is_installed:
        return
    _shim.refusal()  # raises if there is no torch at all
    _host_is_installed = True
    try:
        from tessalloc import _watch_torch

        _watch_torch.begin()
    except (ImportError, AttributeError) as error:
        _warn_once(f"steps and epochs cannot be seen in this torch: {error}")
        return
    if _core.switches(settings).jemalloc and malloc.is_stock():
        try:
            _shim.serve_cpu_tensors()
        except TessallocError as error:
            _warn_once(f"CPU tensors stay on the C library's malloc: {error}")


def _install_for_gpus(settings: str) -> None:
    global _installed_settings
    if _installed_settings is not None and not settings:
        return
    shim = _shim.load()
    core = _core.create(settings)
    launch.record_if_asked(core)
    if shim.tessalloc_torch_install(core, _core.switches(settings).pinned):
        progress.report_to(core)
        if _installed_settings is None and not launch.covers_children():
            _send_tickets()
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


class _Ticket(bytes):
    """A shared tensor's handle, which only Tessalloc can open. A spawned child does not repeat the
    `install()` under its parent's `__main__` guard, so unpickling this does."""

    def __reduce__(self) -> tuple[Callable[[bytes], bytes], tuple[bytes]]:
        return _receive_ticket, (bytes(self),)


def _receive_ticket(ticket: bytes) -> bytes:
    try:
        _install_for_gpus("")
    except TessallocError as error:
        raise TessallocError(
            f"this CUDA tensor comes from a process on Tessalloc, and needs it here too: {error}"
        ) from None
    return ticket


def _send_tickets() -> None:
    import torch

    share: Callable[..., Any] = torch.UntypedStorage._share_cuda_

    @functools.wraps(share)
    def share_ticket(storage: torch.UntypedStorage) -> tuple[Any, ...]:
        device, handle, *rest = share(storage)
        if handle and _core.library().tessalloc_is_ticket(handle, len(handle)):
            handle = _Ticket(handle)
        return device, handle, *rest

    torch.UntypedStorage._share_cuda_ = share_ticket  # type: ignore[method-assign, assignment]
