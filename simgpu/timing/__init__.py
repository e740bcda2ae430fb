"""Puts PyTorch's operators on the simulated GPU's clock. docs/simulator.md has the model."""

import ctypes
import functools
import os
import sys
from pathlib import Path

import simgpu

PROFILES = ("usual", "pessimistic")


@functools.cache
def build() -> Path:
    import torch

    folder = simgpu.build_target(
        "simgpu_operators", "TESSALLOC_BUILD_SIMGPU", torch.__version__, "probes"
    )
    return folder / "simgpu/libsimgpu_operators.so"


def variables(costs: Path | None) -> dict[str, str]:
    """What a process needs besides SIMGPU_CLOCK. A bad cost file raises ValueError."""
    found = {}
    if costs:
        from tessalloc.traces.costs import load

        found["SIMGPU_COSTS"] = ",".join(f"{name}={value}" for name, value in load(costs).items())
    return found | {"SIMGPU_OPERATORS": str(build())}


def observe_operators() -> None:
    """From now on, operators cost time by their bytes and arithmetic."""
    import torch  # noqa: F401 (whose libraries ours needs)

    ctypes.CDLL(os.environ.get("SIMGPU_OPERATORS") or str(build())).simgpu_observe_operators()


def start(profile: str = "usual") -> None:
    """Starts the clock from zero in a process that already runs on the simulated GPU."""
    if simgpu.controls().simgpu_start_clock(profile.encode()) != 0:
        raise ValueError(f"the profile must be {' or '.join(PROFILES)}, not {profile!r}")
    observe_operators()


def print_total() -> None:
    gpu = simgpu.controls()
    if seconds := gpu.simgpu_finish_seconds():
        in_calls = gpu.simgpu_memory_call_seconds()
        print(
            f"simgpu: modelled time {seconds:.6f} s, with {in_calls:.6f} s in memory calls",
            file=sys.stderr,
        )
