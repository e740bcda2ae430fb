"""Builds and loads the small libraries beside this file, for the installed torch."""

import ctypes
import functools
from pathlib import Path

import simgpu


@functools.cache
def build(name: str) -> Path:
    import torch

    folder = simgpu.build_target(name, "TESSALLOC_BUILD_SIMGPU", torch.__version__, "probes")
    return folder / f"tests/probes/lib{name}.so"


def load(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(build(name)))
