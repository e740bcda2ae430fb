"""Real libraries on the computing simulated GPU, under the stock allocator and under Tessalloc."""

import json
import math
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import simgpu

# Each job's module and number of ranks.
JOBS = {
    "ddp": ("distributed", 2),
    "fsdp2": ("distributed", 2),
    "fsdp2_with_prefetcher": ("distributed", 2),
    "prefetcher": ("single", 1),
    "checkpointing": ("single", 1),
    "mixed_precision": ("single", 1),
    "detector": ("detection", 1),
    "trainer": ("language", 1),
    "generate": ("language", 1),
}
ALLOCATORS = {
    "default": ((), {}),
    "expandable": ((), {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
    "tessalloc": (("-m", "tessalloc", "run"), {}),
}
MIB = 1 << 20
ROOMY_MIB = 8192
TIGHT_RATIO = 1.03


@dataclass
class Outcome:
    """A job's result on all of its ranks."""

    allocator: str
    values: list  # by rank: the losses or tokens, and a digest of the weights
    live: int  # the most bytes that one rank's tensors took
    outside: int  # the bytes that NCCL took for itself
    violations: str
    error: str

    @property
    def tight_mib(self) -> int:
        return math.floor((TIGHT_RATIO * self.live + self.outside) / MIB)


def run(allocator: str, capacities: dict[str, int], lag: int = 1) -> dict[str, Outcome]:
    """Runs each job on devices of its own capacity in MiB. The jobs share their imports."""
    launcher, settings = ALLOCATORS[allocator]
    inherited = {key: value for key, value in os.environ.items() if "ALLOC_CONF" not in key}
    with tempfile.TemporaryDirectory() as folder:
        variables = simgpu.environment(computing=1, lag=lag) | settings
        variables |= {"TMPDIR": folder, "OMP_NUM_THREADS": "1"}
        variables["USE_HUB_KERNELS"] = "0"  # or transformers downloads kernels that only a GPU runs
        command = [sys.executable, *launcher, "-m", "real_jobs.ranks", json.dumps(capacities)]
        done = subprocess.run(command, env=inherited | variables, capture_output=True, text=True)
        if done.returncode != 0:
            raise RuntimeError(f"the jobs did not start:\n{done.stderr}")
        return {job: _read_outcome(Path(folder, job), done.stderr) for job in capacities}


def _read_outcome(folder: Path, stderr: str) -> Outcome:
    ranks = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    error = "".join(rank["error"] for rank in ranks)
    if not error and len(ranks) < JOBS[folder.name][1]:
        error = f"a rank crashed or hung:\n{stderr}"
    log = folder / "violations"
    return Outcome(
        allocator=ranks[0]["allocator"] if ranks else "",
        values=[rank["values"] for rank in ranks],
        live=max((rank["live"] for rank in ranks), default=0),
        outside=max((rank["outside"] for rank in ranks), default=0),
        violations=log.read_text() if log.exists() else "",
        error=error,
    )
