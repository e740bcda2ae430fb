"""Chooses how the installed torch reaches Tessalloc: by a shim, or as a pluggable allocator."""

import ctypes
import functools
import os
from dataclasses import dataclass

from tessalloc._adapters.torch import shim, toolchain, trial
from tessalloc._adapters.torch.pluggable import native
from tessalloc._adapters.torch.trial import Failure
from tessalloc._support.errors import TessallocError

VARIABLE = "TESSALLOC_TORCH_ROUTE"
AUTO, SHIM, PLUGGABLE = "auto", "shim", "pluggable"
OLDEST = "2.0"


@dataclass(frozen=True)
class Route:
    kind: str
    is_untested: bool
    failure: Failure | None = None  # why the GPUs cannot be served this way either
    missing_shim: Failure | None = None  # why a torch that could have one has none

    def library(self) -> ctypes.CDLL:
        if self.failure:
            raise TessallocError(f"{self.failure.reason}\n{self.failure.details}".strip())
        return shim.load() if self.kind == SHIM else native.load()


_taken: Route | None = None


def wanted() -> str:
    text = os.environ.get(VARIABLE, "")
    if (word := text.strip().lower() or AUTO) not in (AUTO, SHIM, PLUGGABLE):
        raise ValueError(f"{VARIABLE} must be {AUTO}, {SHIM} or {PLUGGABLE}, not {text!r}")
    return word


def refusal() -> str | None:
    """Why no route can serve the installed torch's GPUs, if that is plain from its version."""
    for_shim = shim.refusal()
    import torch

    if for_shim is None or torch.version.cuda is None or wanted() == SHIM:
        return for_shim
    if toolchain.release(torch.__version__) < toolchain.release(OLDEST):
        needs = f"this Tessalloc needs torch {OLDEST} or later, not {torch.__version__}"
        return f"{needs}. Run: {shim.CURE}"
    return None


def choose(afresh: bool = False) -> Route:
    """With `afresh`, an untested torch is tried again whatever was found before."""
    if _taken and not afresh:
        return _taken
    if reason := refusal():
        raise TessallocError(reason)
    missing = None
    if wanted() != PLUGGABLE and shim.refusal() is None:
        missing = (trial.try_again() if afresh else trial.failure()) or _failure_to_build()
        if not (missing and missing.lacks_shim and wanted() == AUTO):
            return Route(SHIM, shim.is_untested(), missing)
    failure = _failure_to_link() or trial.of_pluggable(afresh)
    return Route(PLUGGABLE, native.is_untested(), failure, missing)


def take(chosen: Route) -> None:
    """torch is on it from now on."""
    global _taken
    _taken = chosen


def is_taken() -> bool:
    return _taken is not None


def library() -> ctypes.CDLL:
    return choose().library()


def core() -> ctypes.c_void_p:
    return ctypes.c_void_p(library().tessalloc_torch_core())


def _failure_to_build() -> Failure | None:
    return _build_once(*(os.environ.get(name) for name in ("CXX", "TESSALLOC_CACHE_DIR")))


@functools.cache  # a compiler may take long to fail
def _build_once(*_circumstances: str | None) -> Failure | None:
    try:
        shim.load()
    except TessallocError as error:
        reason, _, details = str(error).partition("\n")
        return Failure(reason, details, lacks_shim=True)
    return None


def _failure_to_link() -> Failure | None:
    try:
        native.load()
    except TessallocError as error:
        return Failure(f"{error}. Run: {shim.CURE}")
    return None
