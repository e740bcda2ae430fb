"""Asks NVIDIA's driver what it has. A fork cannot use CUDA after that."""

import ctypes

from tessalloc._native import core
from tessalloc._native.structs import DriverInfo
from tessalloc._support.errors import TessallocError


def _info() -> DriverInfo:
    info = DriverInfo()
    core.check(core.library().tessalloc_get_driver_info(ctypes.byref(info), ctypes.sizeof(info)))
    return info


def version() -> str:
    number = _info().version
    return f"{number // 1000}.{number % 1000 // 10}"


def _has_virtual_memory(index: int) -> bool:
    answer = ctypes.c_int()
    core.check(core.library().tessalloc_has_virtual_memory(index, ctypes.byref(answer)))
    return bool(answer)


def gpus() -> list[bool]:
    """For each, whether it has virtual memory management."""
    return [_has_virtual_memory(index) for index in range(_info().devices)]


def free_bytes(index: int) -> int:
    """Unlike the others, this starts a context. A GPU that admits none has nothing free."""
    free = ctypes.c_size_t()
    failed = core.library().tessalloc_free_device_bytes(index, ctypes.byref(free))
    return 0 if failed else free.value


def can_capture() -> bool:
    return bool(_info().can_capture)


def has_gpu() -> bool:
    try:
        return bool(gpus())
    except TessallocError:
        return False
