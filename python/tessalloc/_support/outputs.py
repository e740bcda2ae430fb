"""The files that the commands write. Each replaces only an empty file or one of its own kind."""

import glob
import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path

from tessalloc._os import files

# In the order of the core's trace/trace_file.cpp, which names the traces.
_RANK_VARIABLES = ("RANK", "PADDLE_TRAINER_ID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


def rank() -> str | None:
    for name in _RANK_VARIABLES:
        if (value := os.environ.get(name, "")).isascii() and value.isdecimal():
            # Slurm calls even a lone batch script task 0.
            return None if value == "0" and name != "RANK" else value
    return None


def of_ranks(trace: Path) -> list[Path]:
    """The traces that ranks have written in place of this one."""
    return sorted(trace.parent.glob(f"{glob.escape(trace.stem)}.rank*{glob.escape(trace.suffix)}"))


def may_replace(path: Path, signature: bytes) -> bool:
    """Whether nothing is there, or a regular file that is empty or begins with `signature`."""
    if not path.exists():
        return True
    if not (path.is_file() and files.may_read(path) and files.may_write(path)):
        return False
    with path.open("rb") as file:
        return file.read(len(signature)) in (b"", signature)


def numbered(path: Path) -> Iterator[Path]:
    """job.trace, job.2.trace, job.3.trace and so on."""
    yield path
    for number in itertools.count(2):
        yield path.with_name(f"{path.stem}.{number}{path.suffix}")


def lock(descriptor: int, deadline: float) -> bool:
    """False if another process still holds the file at `deadline`, by time.monotonic()."""
    while not files.try_lock(descriptor):
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.02)
    return True
