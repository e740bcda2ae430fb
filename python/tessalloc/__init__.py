"""A CUDA caching allocator that defragments by remapping idle pages."""

from tessalloc import torch as torch
from tessalloc._core import TessallocError
from tessalloc.progress import epoch_end, phase, step_end
from tessalloc.torch import install, stats

__all__ = ["TessallocError", "epoch_end", "install", "phase", "stats", "step_end"]
