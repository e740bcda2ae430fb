"""The GPU that a benchmark runs on, and the programs of bench/native under each peer."""

import contextlib
import functools
import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import simgpu
from bench.harness import trace_set
from bench.harness.figures import Figures, progress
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
def program(name: str) -> Path:
    import torch

    progress(f"building {name}")
    folder = simgpu.build_target(name, "TESSALLOC_BUILD_BENCH", torch.__version__, "bench")
    return folder / "bench/native" / name


def variables(peer: str) -> dict[str, str]:
    return peers.environment(peer) | environment()


@contextlib.contextmanager
def saved(traces: dict[str, Recording]) -> Iterator[dict[str, Path]]:
    with tempfile.TemporaryDirectory() as folder:
        yield {name: trace_set.save(each, Path(folder, name)) for name, each in traces.items()}


@contextlib.contextmanager
def replayer(peer: str) -> Iterator[Callable[..., Figures]]:
    """Replays a saved trace on a device of so many bytes."""
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    command = [program("replay"), peer]
    with (
        tempfile.TemporaryFile("w+") as log,  # the peers warn of each refusal
        subprocess.Popen(command, env=variables(peer), stderr=log, text=True, **pipes) as process,
    ):

        def replay(trace: Path, capacity: float, lags: bool = False) -> Figures:
            os.write(process.stdin.fileno(), f"{int(capacity)} {lags:d} {trace}\n".encode())
            with contextlib.suppress(ValueError):
                return json.loads(process.stdout.readline())
            log.seek(0)
            raise RuntimeError(f"replaying under {peer} failed:\n{log.read()[-3000:]}")

        yield replay
    if process.returncode:
        raise RuntimeError(f"{peer} broke one of the simulated GPU's rules")
