"""Keeps Paddle from sending one of our GPU tensors to another process.

It would ask the driver for the handle of a cudaMalloc allocation that starts at the tensor. For
mapped memory that fails obscurely, and within a plain segment the receiver could get other bytes.
"""

import ctypes
import functools
from typing import Any

import paddle
from tessalloc._support.errors import TessallocError


def begin(adapter: ctypes.CDLL) -> None:
    bindings = paddle.framework.core
    kind = getattr(bindings, "DenseTensor", None) or bindings.LoDTensor
    share = kind._share_cuda

    @functools.wraps(share)
    def share_unless_ours(tensor: Any) -> Any:
        if tensor._is_initialized() and tensor._place().is_gpu_place():
            device = tensor._place().gpu_device_id()
            if adapter.tessalloc_paddle_holds(device, ctypes.c_void_p(tensor._ptr())):
                raise TessallocError(
                    "Paddle cannot send a GPU tensor of Tessalloc's to another process. Send its "
                    "cpu(), or make it with paddle.to_tensor(array) while paddle.set_flags has "
                    "FLAGS_use_system_allocator on"
                )
        return share(tensor)

    kind._share_cuda = share_unless_ours
