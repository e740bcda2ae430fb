"""The handle of a shared tensor in mapped memory, which PyTorch's own allocator cannot open.

So its pickle brings the few lines that can, for a receiver that is not on Tessalloc.
"""

import functools
import operator
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tessalloc._native import core

_MARK = "_opens_tessalloc_tickets"  # in torch.storage
_PREPARE = f"""
import torch
if not hasattr(torch.storage, {_MARK!r}):
    exec(source, globals())
    accept_tickets()
"""
# It is a name in a pickle, which may hold no full stop.
_EXPLANATION = (
    "this CUDA tensor comes from a process with SGLang on Tessalloc, and needs Tessalloc here too: "
    "start this process with `tessalloc run`; or let the sender share plain memory, with "
    "TESSALLOC_CONF=segments:plain"
)


@functools.cache
def _receivers_source() -> str:
    return (Path(__file__).parents[2] / "_os/linux/ticket_receiver.py").read_text()


class _Preparation:
    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_PREPARE, {"source": _receivers_source(), "__name__": "tessalloc_tickets"})


class _Ticket(bytes):
    def __reduce__(self) -> tuple[Any, ...]:
        import torch

        # SGLang's unpickler allows only some names. A receiver that misses this one prints it.
        if "sglang" in sys.modules:
            return getattr(torch.storage, _EXPLANATION), (bytes(self),)
        return operator.getitem, ((_Preparation(), bytes(self)), 1)


def accept() -> None:
    import torch

    def receive_by_name(ticket: bytes) -> bytes:
        execute, arguments = _Preparation().__reduce__()
        execute(*arguments)
        return ticket

    receive_by_name.__module__, receive_by_name.__qualname__ = "torch.storage", _EXPLANATION
    setattr(torch.storage, _EXPLANATION, receive_by_name)


def send() -> None:
    """For the shim, which opens tickets itself."""
    import torch

    share: Callable[..., Any] = torch.UntypedStorage._share_cuda_

    @functools.wraps(share)
    def share_ticket(storage: torch.UntypedStorage) -> tuple[Any, ...]:
        device, handle, *rest = share(storage)
        if handle and core.library().tessalloc_is_ticket(handle, len(handle)):
            handle = _Ticket(handle)
        return device, handle, *rest

    torch.UntypedStorage._share_cuda_ = share_ticket  # type: ignore[method-assign, assignment]
    setattr(torch.storage, _MARK, True)
