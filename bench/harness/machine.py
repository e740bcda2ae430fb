"""The GPU that a benchmark runs on, and the programs of bench/native under each peer."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import simgpu
from bench.harness.figures import progress
from bench.harness.player import Player
from bench.harness.recorded import program_of_trace
from simgpu import peers
from simgpu.peers import ASYNC, DEFAULT, EXPANDABLE, RMM, TESSALLOC
from tessalloc.traces.events import Recording

ROOMY_MIB = 140 << 10


@functools.cache
def gpu() -> str | None:
    return simgpu.real_gpu_name()


def label() -> str:
    import torch

    return f"{f'Real GPU ({gpu()})' if gpu() else 'Simulated GPU'}, torch {torch.__version__}"


def environment() -> dict[str, str]:
    return {} if gpu() else simgpu.environment(mib=ROOMY_MIB)


def native_peers() -> list[str]:
    return [DEFAULT, EXPANDABLE, RMM, *([ASYNC] if gpu() else []), TESSALLOC]


@functools.cache
def latency_program() -> Path:
    import torch

    progress("building latency")
    folder = simgpu.build_target("latency", "TESSALLOC_BUILD_BENCH", torch.__version__, "bench")
    return folder / "bench/native/latency"


def variables(peer: str) -> dict[str, str]:
    return peers.environment(peer) | environment()


@contextlib.contextmanager
def saved(traces: dict[str, Recording]) -> Iterator[dict[str, Path]]:
    """As programs, which are not timed."""
    with tempfile.TemporaryDirectory() as folder:
        for name, recording in traces.items():
            Path(folder, name).write_bytes(program_of_trace(recording, timed=False).words)
        yield {name: Path(folder, name) for name in traces}


def player(peer: str) -> Player:
    return Player(peer, variables(peer))
