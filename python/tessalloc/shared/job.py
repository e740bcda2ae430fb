"""Names the job that this process belongs to, so that its ranks agree and no other job does.

In doubt two processes are of different jobs: that costs a second copy, never wrong data.
"""

import contextlib
import os
from pathlib import Path
from typing import Any

import psutil

# A variable that numbers the ranks, and the one that counts them.
_RANKS = {
    "RANK": "WORLD_SIZE",
    "LOCAL_RANK": "WORLD_SIZE",
    "PADDLE_TRAINER_ID": "PADDLE_TRAINERS_NUM",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "SLURM_PROCID": "SLURM_STEP_NUM_TASKS",
}
# What tells apart the jobs that one shell starts.
_MARKS = (
    *("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
    *("PADDLE_MASTER", "SLURM_JOB_ID", "SLURM_STEP_ID"),
)
_TOGETHER_SECONDS = 0.5


def _ranks(process: Any) -> dict[str, str]:
    """As the process was started. A batch script is no rank, though Slurm gives it a number."""
    given: dict[str, str] = process.environ()
    given.setdefault("SLURM_STEP_NUM_TASKS", "1")
    return {
        rank: given[rank]
        for rank, size in _RANKS.items()
        if rank in given and given.get(size) != "1"
    }


def _is_offshoot(process: Any, parent: Any) -> bool:
    """A fork, or what multiprocessing starts."""
    command = process.cmdline()
    return command == parent.cmdline() or any(
        part.startswith("from multiprocessing.") for part in command
    )


def _launcher() -> Any:
    """The process that started the ranks, or the main one of a job without ranks."""
    process = psutil.Process()
    with contextlib.suppress(psutil.Error):  # Slurm's is not ours to read
        while (parent := process.parent()) and _is_offshoot(process, parent):
            process = parent
    if not (ranks := _ranks(process)):
        return _oldest_twin(process)
    with contextlib.suppress(psutil.Error):
        while _ranks(process) == ranks and (parent := process.parent()):
            process = parent
    return process


def _oldest_twin(process: Any) -> Any:
    """Identical commands that one parent starts in a loop are ranks without numbers."""

    def is_twin(other: Any) -> bool:
        with contextlib.suppress(psutil.Error):
            together = abs(other.create_time() - process.create_time()) < _TOGETHER_SECONDS
            return together and all(
                getattr(other, trait)() == getattr(process, trait)()
                for trait in ("cmdline", "cwd", "environ")
            )
        return False

    siblings = parent.children() if (parent := process.parent()) else []
    return min(
        [process, *filter(is_twin, siblings)], key=lambda each: (each.create_time(), each.pid)
    )


def identity() -> str:
    if named := os.environ.get("TESSALLOC_JOB", "").strip():
        return named
    pid = _launcher().pid
    # In ticks since boot, which unlike a date does not move with the clock.
    started = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19]
    namespace = Path("/proc/self/ns/pid").readlink()
    return repr((namespace, pid, started, [os.environ.get(mark) for mark in _MARKS]))
