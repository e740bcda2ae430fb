"""Keeps Paddle's sharing of GPU tensors between processes from delivering the wrong bytes.

Paddle sends the handle of the allocation that holds a tensor, and the tensor's offset within its
own block. It takes the two for the same, which under Tessalloc they are not.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import paddle

from tessalloc import _core


class _Location(ctypes.Structure):
    """The start of tessalloc_location."""

    _fields_ = [
        ("bytes", ctypes.c_size_t),
        ("requested_bytes", ctypes.c_size_t),
        ("plain_base", ctypes.c_void_p),
    ]


def _offset_in_allocation(core: ctypes.c_void_p, address: int) -> int:
    location = _Location()
    status = _core.library().tessalloc_locate(
        core,
        ctypes.c_void_p(address),
        ctypes.byref(location),
        ctypes.c_size_t(ctypes.sizeof(location)),
    )
    if status != _core.OK:
        raise _core.TessallocError(
            "this GPU tensor is a view, a graph's or not Tessalloc's, and cannot be sent to "
            "another process. Send its clone()"
        )
    if not location.plain_base:
        raise _core.TessallocError(
            "Paddle cannot send a GPU tensor in mapped memory to another process. Send its cpu(), "
            "or set TESSALLOC_CONF=segments:plain, which gives up defragmentation and spill"
        )
    return address - int(location.plain_base)


def begin(core: ctypes.c_void_p, is_in_use: Callable[[], bool]) -> None:
    bindings = paddle.framework.core
    kind = getattr(bindings, "DenseTensor", None) or bindings.LoDTensor
    share = kind._share_cuda

    @functools.wraps(share)
    def share_with_offset(tensor: Any) -> Any:
        if not (is_in_use() and tensor._is_initialized() and tensor._place().is_gpu_place()):
            return share(tensor)
        offset = _offset_in_allocation(core, tensor._ptr())
        handle, _, *rest = share(tensor)
        return handle, offset, *rest

    kind._share_cuda = share_with_offset
