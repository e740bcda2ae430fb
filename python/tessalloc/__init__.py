"""A CUDA caching allocator that defragments by remapping idle pages."""

from tessalloc import torch as torch
from tessalloc._core import TessallocError
from tessalloc.torch import install, stats

__all__ = ["TessallocError", "install", "stats"]
