"""Reads how much a job uses of each thing that a host runs out of."""

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from tessalloc import _core

RAM, CGROUP, HOST_LIMIT = MEMORY = ("RAM", "the cgroup limit", "host_limit")
SHM, DESCRIPTORS = "/dev/shm", "file descriptors"


@dataclass(frozen=True)
class Resource:
    name: str
    used: int
    limit: int
    cache: int = 0  # page cache, which is not in `used`
    pid: int = 0  # where the limit is one process's


@dataclass
class Member:
    """One process of the job."""

    pid: int
    parent: int
    share: int  # of anonymous and shared memory, with each page split among its users
    anonymous: int
    private: int
    mapped_files: int
    looks_forked: bool
    report: dict[str, float] = field(default_factory=dict)

    @property
    def is_worker(self) -> bool:
        return bool(self.report.get("is_worker", self.looks_forked))


def shared_resources() -> list[Resource]:
    """Cheap to read, whatever the job's size."""
    limits = zip(MEMORY, _core.host_limits(), strict=False)
    found = [Resource(name, each.used, each.limit, each.cache) for name, each in limits]
    with contextlib.suppress(OSError):
        shm = os.statvfs(SHM)
        if shm.f_blocks:
            used = (shm.f_blocks - shm.f_bavail) * shm.f_frsize
            found.append(Resource(SHM, used, shm.f_blocks * shm.f_frsize))
    return found


def tree(root: Any) -> list[Any]:
    with contextlib.suppress(psutil.Error):
        # Where the job is a container's first process, the watchdog becomes its child.
        return [each for each in (root, *root.children(recursive=True)) if each.pid != os.getpid()]
    return []


def descriptors(processes: list[Any]) -> list[Resource]:
    """Of the process that is nearest to its limit."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            limit = process.rlimit(psutil.RLIMIT_NOFILE)[0]
            found.append(Resource(DESCRIPTORS, process.num_fds(), max(1, limit), pid=process.pid))
    return sorted(found, key=lambda each: each.used / each.limit)[-1:]


def _member(process: Any) -> Member:
    rows = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()[1:]
    size = {name: int(value) << 10 for name, value, _ in map(str.split, rows)}
    parent = process.parent()
    files = size.get("Pss_File:", 0)  # from Linux 5.3
    return Member(
        pid=process.pid,
        parent=process.ppid(),
        share=size["Pss:"] - files,
        anonymous=size["Anonymous:"],
        private=min(size["Private_Dirty:"], size["Anonymous:"]),
        mapped_files=files,
        looks_forked=parent is not None and parent.cmdline() == process.cmdline(),
    )


def members(processes: list[Any]) -> list[Member]:
    """Dear: the kernel walks each process's pages."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError, KeyError):  # it has just ended
            found.append(_member(process))
    return found
