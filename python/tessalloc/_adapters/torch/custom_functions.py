"""Keeps what a custom autograd function saves on the device.

Its forward pass may have put an address into a table for a kernel, where nothing shows it.
"""

import functools
from typing import Any

import torch
from torch.autograd.function import FunctionCtx
from torch.multiprocessing.reductions import StorageWeakRef

from tessalloc._support.interruptions import OwnFailures

_KNOWN_TO_KEEP_NONE = ("torch.utils.checkpoint", "torch._functorch._aot_autograd.", "torch.nn.")


def _keeps_no_address(function: Any) -> bool:
    is_known = str(getattr(function, "__module__", "")).startswith(_KNOWN_TO_KEEP_NONE)
    return is_known or getattr(function, "keeps_no_address", False) is True


def watch() -> None:
    save = FunctionCtx.save_for_backward

    @functools.wraps(save)
    def save_for_backward(context: Any, *tensors: Any) -> None:
        save(context, *tensors)
        if _keeps_no_address(getattr(context, "_forward_cls", None)):
            return
        context._tessalloc_anchors = anchors = []  # see Note [Who holds a tensor]
        with torch._C.DisableTorchFunction():
            for tensor in tensors:
                if isinstance(tensor, torch.Tensor) and tensor.is_cuda:
                    with OwnFailures(RuntimeError):  # it has no storage
                        anchors.append(StorageWeakRef(tensor.untyped_storage()))

    FunctionCtx.save_for_backward = save_for_backward  # type: ignore[method-assign,assignment]
