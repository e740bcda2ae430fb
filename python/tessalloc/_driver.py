"""Asks NVIDIA's driver what it has. That starts no context, but a fork cannot use CUDA after it."""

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


def has_gpu() -> bool:
    try:
        return bool(gpus())
    except TessallocError:
        return False
