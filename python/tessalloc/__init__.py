"""A CUDA caching allocator that defragments by remapping idle pages, and tools for the host."""

import os as _os

from tessalloc import paddle as paddle
from tessalloc import progress as _progress
from tessalloc import torch as torch
from tessalloc._core import TessallocError
from tessalloc._frameworks import stats
from tessalloc.host import reporter as _reporter
from tessalloc.host.malloc import host_stats
from tessalloc.progress import epoch_end, phase, return_spilled, step_end
from tessalloc.shared.shared_list import SharedList
from tessalloc.torch import install

__all__ = [
    "SharedList",
    "TessallocError",
    "epoch_end",
    "host_stats",
    "install",
    "phase",
    "return_spilled",
    "stats",
    "step_end",
]

if _reporter.VARIABLE in _os.environ:
    _reporter.begin(_progress.pulse)
