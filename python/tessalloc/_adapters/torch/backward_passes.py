"""Reads autograd's objects only while no backward pass runs. See Note [Backward passes]."""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from tessalloc._adapters.torch import route
from tessalloc._diagnosis.effort import is_only_thread

_Result = TypeVar("_Result")


@functools.cache
def watch() -> bool:
    return bool(route.library().tessalloc_torch_watch_backward(os.fsencode(torch._C.__file__)))


def between(read: Callable[[Any], _Result], source: object) -> _Result | None:
    """None if a pass is under way."""
    if not watch():
        return read(source) if is_only_thread() else None
    library = route.library()
    try:
        return read(source) if library.tessalloc_torch_begin_reading() else None
    finally:
        library.tessalloc_torch_end_reading()
