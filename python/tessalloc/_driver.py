"""Asks NVIDIA's driver what it has. A fork cannot use CUDA after that."""

import ctypes
from typing import Any

from tessalloc._core import TessallocError

_VIRTUAL_MEMORY_ATTRIBUTE = 102


def _call(name: str, *arguments: Any) -> None:
    try:
        status = getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments)
    except (OSError, AttributeError) as error:
        raise TessallocError(f"the driver cannot be loaded: {error}") from None
    if status:
        raise TessallocError(f"the driver shows no GPU: {name} failed with {status}")


def _ask(name: str, *arguments: int) -> int:
    answer = ctypes.c_int()
    _call(name, ctypes.byref(answer), *arguments)
    return answer.value


def version() -> str:
    number = _ask("cuDriverGetVersion")
    return f"{number // 1000}.{number % 1000 // 10}"


def gpus() -> list[bool]:
    """For each, whether it has virtual memory management."""
    _call("cuInit", 0)
    devices = [_ask("cuDeviceGet", index) for index in range(_ask("cuDeviceGetCount"))]
    return [bool(_ask("cuDeviceGetAttribute", _VIRTUAL_MEMORY_ATTRIBUTE, each)) for each in devices]


def free_bytes(index: int) -> int:
    """Unlike the others, this starts a context. A GPU that admits none has nothing free."""
    context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    try:
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), _ask("cuDeviceGet", index))
        _call("cuCtxSetCurrent", context)
        _call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    except TessallocError:
        return 0
    return free.value


def can_capture() -> bool:
    return hasattr(ctypes.CDLL("libcuda.so.1"), "cuStreamBeginCapture_v2")


def has_gpu() -> bool:
    try:
        return bool(gpus())
    except TessallocError:
        return False
