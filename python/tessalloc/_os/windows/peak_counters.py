"""Windows' own records of the most memory that a process or a job object has committed."""

import contextlib
import math
import sys
from collections.abc import Set
from typing import NamedTuple

import psutil

from tessalloc._os.process_figures import Change
from tessalloc._os.windows import companion, job_object, limits

assert sys.platform == "win32"


class Reading(NamedTuple):
    anonymous: int
    highest: int
    cpu_seconds: float


def read(pid: int) -> Reading:
    process = psutil.Process(pid)
    memory = process.memory_info()
    return Reading(memory.pagefile, memory.peak_pagefile, sum(process.cpu_times()[:2]))


class Counters:
    """The system's CommitPeak is not among them, since any program since the boot may have set it.
    The job object is the launcher's own, and has held no other job."""

    def __init__(self, job: int) -> None:
        self._highest = 0

    def advance(self) -> None:
        """Each reading stands for itself."""

    def change(self, before: Reading | None, now: Reading) -> Change:
        """`before` is None for a process that has not been read yet."""
        is_new_peak = before is None or now.highest > before.highest
        # Committing takes no page fault, so only a process that has not run is known to be level.
        return Change(now.highest if is_new_peak else None, 0 if before == now else math.inf)

    def excess_of_job(self, pids: Set[int], most_growth: float) -> int:
        """How much more the job as a whole held at a new peak since the last call than now."""
        with contextlib.suppress(OSError):
            job = companion.job
            before, self._highest = self._highest, job_object.limits_of(job)["PeakJobMemoryUsed"]
            if self._highest > before:
                return max(0, self._highest - sum(limits.commit_in(job).values()))
        return 0
