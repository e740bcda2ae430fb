"""Reads a gradient only while no backward pass runs, since one replaces it without the GIL."""

import functools
import threading
from typing import Any

import paddle
from tessalloc._os import processes


class _Passes:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.running: set[object] = set()


_passes = _Passes()


@functools.cache
def watch() -> None:
    eager = paddle.framework.core.eager
    original = eager.run_backward

    @functools.wraps(original)
    def run_backward(*arguments: Any, **options: Any) -> Any:
        this_pass = object()
        try:
            with _passes.lock:
                _passes.running.add(this_pass)
            return original(*arguments, **options)
        finally:
            _passes.running.discard(this_pass)

    eager.run_backward = run_backward
    processes.call_in_forked_child(functools.partial(_Passes.__init__, _passes))


def gradient_of(tensor: Any) -> Any:
    with _passes.lock:
        return None if _passes.running else tensor._grad_ivar()
