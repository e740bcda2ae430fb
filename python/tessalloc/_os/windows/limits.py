"""Limits on committed memory: the system's, and those of the job object around this process."""

import contextlib
import ctypes
import sys
from ctypes.wintypes import BOOL, DWORD

import psutil
import win32job

from tessalloc._os.windows import job_object, kernel32

assert sys.platform == "win32"

_SIZE = ctypes.c_size_t


class _Performance(ctypes.Structure):
    c_name = "PERFORMANCE_INFORMATION"
    _fields_ = [
        ("cb", DWORD),
        ("CommitTotal", _SIZE),
        ("CommitLimit", _SIZE),
        ("OtherPageCounts", _SIZE * 7),
        ("PageSize", _SIZE),
        ("ObjectCounts", DWORD * 3),
    ]


# pywin32 lacks it, and its GlobalMemoryStatusEx gives the lower of our limit and the system's.
_get_performance = kernel32.function("K32GetPerformanceInfo", BOOL, ctypes.c_void_p, DWORD)


def commit_in(job: int | None) -> dict[int, int]:
    """What each process of that job object has committed."""
    found = {}
    for pid in job_object.processes_in(job):
        with contextlib.suppress(psutil.Error, OSError):
            found[pid] = psutil.Process(pid).memory_info().pagefile
    return found


def on_commit() -> list[tuple[str, int, int, int]]:
    """Each limit's scope, its use and size in bytes, and the process if it is one process's."""
    system = _Performance()
    _get_performance(ctypes.byref(system), ctypes.sizeof(system))
    page = system.PageSize
    found = [("system", system.CommitTotal * page, system.CommitLimit * page, 0)]
    with contextlib.suppress(OSError):  # this process is in no job object
        job = job_object.limits_of(None)
        flags = job["BasicLimitInformation"]["LimitFlags"]
        is_on_all = flags & win32job.JOB_OBJECT_LIMIT_JOB_MEMORY
        is_on_each = flags & win32job.JOB_OBJECT_LIMIT_PROCESS_MEMORY
        commit = commit_in(None) if is_on_all or is_on_each else {}
        if commit and is_on_all:
            found.append(("job", sum(commit.values()), job["JobMemoryLimit"], 0))
        if commit and is_on_each:
            largest = max(commit, key=commit.__getitem__)
            found.append(("process", commit[largest], job["ProcessMemoryLimit"], largest))
    return found
