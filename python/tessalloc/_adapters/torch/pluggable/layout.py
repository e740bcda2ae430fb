"""Measures where this torch keeps what offloading reads, in place of reading its headers."""

import ctypes

import torch

from tessalloc._adapters.torch import toolchain, versions
from tessalloc._adapters.torch.pluggable import native

_WORD = 8
_WORDS_SEARCHED = 12  # which both objects have
_OWNS_WRAPPER = 1


class Layout(ctypes.Structure):
    c_name = "struct tessalloc_torch_layout"
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in (
            *("plain_tensor_table", "weak_count", "storage_in_tensor", "wrapper_in_tensor"),
            *("data_in_storage", "wrapper_in_storage", "wrappers_keep_their_reference"),
        )
    ]


def _word(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _count(address: int) -> int:
    return ctypes.c_uint32.from_address(address).value & 0x7FFFFFFF


def _offset_of(value: int, address: int) -> int:
    for offset in range(0, _WORDS_SEARCHED * _WORD, _WORD):
        if _word(address + offset) == value:
            return offset
    raise LookupError


def _measure() -> Layout:
    holder, tensor = (torch.empty(1, device="cpu", dtype=torch.float32) for _ in range(2))
    storage = tensor.untyped_storage()
    of_tensor, of_storage = tensor._cdata, storage._cdata
    layout = Layout(
        plain_tensor_table=_word(of_tensor),
        storage_in_tensor=_offset_of(of_storage, of_tensor),
        wrapper_in_tensor=_offset_of(id(tensor), of_tensor),
        data_in_storage=_offset_of(tensor.data_ptr(), of_storage),
    )
    # Two counts of one width lie between the table's pointer and the first member.
    layout.weak_count = (_WORD + layout.storage_in_tensor) // 2
    if tensor.untyped_storage() is storage:
        layout.wrapper_in_storage = _offset_of(id(storage), of_storage)

    holder.grad = tensor
    del tensor, storage
    keeps = not _word(of_tensor + layout.wrapper_in_tensor) & _OWNS_WRAPPER
    layout.wrappers_keep_their_reference = keeps
    for each in (of_tensor, of_storage):
        if (_count(each + _WORD), _count(each + layout.weak_count)) != (1 + keeps, 1):
            raise LookupError
    return layout


def describe() -> bool:
    """Tells the library, and returns whether it can offload in this torch."""
    if toolchain.release(torch.__version__) > toolchain.release(versions.NEWEST):
        return False  # how it saves a tensor cannot be measured
    try:
        with torch.inference_mode(False):
            layout = _measure()
    except LookupError:
        return False
    return bool(native.load().tessalloc_pluggable_describe_layout(ctypes.byref(layout)))
