"""Runs bench/native/player.cpp, which plays programs under one allocator."""

import contextlib
import functools
import json
import os
import subprocess
import tempfile
from pathlib import Path

import simgpu
from bench.harness.figures import Figures
from simgpu.peers import RMM, TESSALLOC

IDLE, LAGGING = "idle", "lagging"  # the paces of a GPU that has no profile of costs


class PlayError(RuntimeError):
    """The allocator crashed, raised something other than an OOM, or broke a rule of the GPU."""


@functools.cache
def _program() -> Path:
    import torch

    folder = simgpu.build_target("player", "TESSALLOC_BUILD_SIMGPU", torch.__version__, "probes")
    return folder / "bench/native/player"


def _libraries(peer: str, core: Path | None) -> list[Path]:
    import torch

    from tessalloc._adapters.torch import shim
    from tessalloc._support.package import packaged

    if peer == RMM:
        folder = simgpu.build_target(
            "rmm_peer", "TESSALLOC_BUILD_BENCH", torch.__version__, "bench"
        )
        return [folder / "bench/native/librmm_peer.so"]
    if peer == TESSALLOC:
        torch_cuda = Path(torch.__file__).with_name("lib") / "libtorch_cuda.so"
        return [torch_cuda, core or packaged("lib/libtessalloc.so"), shim.build()]
    return []


class Player(contextlib.ExitStack):
    """A process that forks for each run. `core` is a library in place of the installed one."""

    def __init__(self, peer: str, variables: dict[str, str], core: Path | None = None) -> None:
        super().__init__()
        self._peer = peer
        self._log = Path(self.enter_context(tempfile.TemporaryDirectory()), "log")
        command = [_program(), peer, *_libraries(peer, core)]
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        with self._log.open("a") as errors:
            process = subprocess.Popen(command, env=variables, stderr=errors, **pipes)
        self._process = self.enter_context(process)

    def play(self, program: Path, capacity: float, pace: str = IDLE) -> Figures:
        """On a device of so many bytes. With a profile of costs as its `pace`, the run is timed."""
        with contextlib.suppress(ValueError, BrokenPipeError):
            os.write(self._process.stdin.fileno(), f"{int(capacity)} {pace} {program}\n".encode())
            return json.loads(self._process.stdout.readline()) | {"said": self._take_log()}
        raise PlayError(f"under {self._peer}, on {int(capacity) >> 20} MiB:\n{self._take_log()}")

    def _take_log(self) -> str:
        text = self._log.read_text(errors="replace")[:3000]
        self._log.write_text("")
        return text
