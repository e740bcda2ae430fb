"""Limits that a process sets on itself before it reads what it cannot trust."""

import _winapi
import faulthandler
import os
import sys

import win32job

from tessalloc._os.windows import processes

assert sys.platform == "win32"

OUT_OF_TIME = 1  # the exit status, which faulthandler chooses


def limit_memory(more_bytes: int) -> None:
    """Past that, Python raises MemoryError."""
    job, kind = win32job.CreateJobObject(None, ""), win32job.JobObjectExtendedLimitInformation
    limits = win32job.QueryInformationJobObject(job, kind)
    limits["BasicLimitInformation"]["LimitFlags"] = win32job.JOB_OBJECT_LIMIT_PROCESS_MEMORY
    limits["ProcessMemoryLimit"] = processes.anonymous_bytes() + more_bytes
    win32job.SetInformationJobObject(job, kind, limits)
    win32job.AssignProcessToJobObject(job, _winapi.GetCurrentProcess())  # which keeps it alive


def limit_time(more_seconds: float) -> None:
    """In place of any earlier limit. It counts the time that passes, on a thread that needs no GIL.
    A job object's limit would leave out the time in the kernel."""
    faulthandler.dump_traceback_later(
        more_seconds, file=os.open(os.devnull, os.O_WRONLY), exit=True
    )
