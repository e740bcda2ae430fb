"""The handle of a shared tensor in mapped memory, which only Tessalloc can open.

PyTorch's allocator would blame a newer version of torch. So the handle is pickled in a way that
tells a receiver without Tessalloc the true cause.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from tessalloc._native import core

CAUSE = "this CUDA tensor comes from a process on Tessalloc, and needs it here too"
SENDERS_CURE = "Or let the sender share plain memory, with TESSALLOC_CONF=segments:plain"
# It is also a name in a pickle, which may hold no full stop.
_EXPLANATION = (
    f"{CAUSE}: install the tessalloc package and start this process with `tessalloc run`; "
    f"o{SENDERS_CURE[1:]}"
)
_RECEIVE = f"""
try:
    from tessalloc.torch import _receive_ticket
except ImportError:
    raise RuntimeError({_EXPLANATION!r}) from None
_receive_ticket(b"")
"""


class _Installation:
    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_RECEIVE, {})


class _InstallingTicket(bytes):
    """Unpickling it installs Tessalloc, which a child does not inherit from `install()`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((_Installation(), bytes(self)), 1)


class _Ticket(bytes):
    """For a job whose processes all have Tessalloc. It carries no code, which the unpicklers of
    SGLang and others would refuse. Any other receiver misses a name that is the explanation."""

    def __reduce__(self) -> tuple[Any, ...]:
        import torch

        return getattr(torch.storage, _EXPLANATION), (bytes(self),)


def accept(receive: Callable[[bytes], bytes]) -> None:
    import torch

    def receive_by_name(ticket: bytes) -> bytes:
        return receive(ticket)

    receive_by_name.__module__, receive_by_name.__qualname__ = "torch.storage", _EXPLANATION
    setattr(torch.storage, _EXPLANATION, receive_by_name)


def send(receivers_are_covered: bool) -> None:
    import torch

    share: Callable[..., Any] = torch.UntypedStorage._share_cuda_
    kind = _Ticket if receivers_are_covered else _InstallingTicket

    @functools.wraps(share)
    def share_ticket(storage: torch.UntypedStorage) -> tuple[Any, ...]:
        device, handle, *rest = share(storage)
        if handle and core.library().tessalloc_is_ticket(handle, len(handle)):
            handle = kind(handle)
        return device, handle, *rest

    torch.UntypedStorage._share_cuda_ = share_ticket  # type: ignore[method-assign, assignment]
