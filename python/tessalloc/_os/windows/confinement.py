"""Limits that a process sets on itself before it reads what it cannot trust."""

import ctypes
import faulthandler
import os
import sys

from tessalloc._os.windows import job_object, kernel32, processes
from tessalloc._os.windows.kernel32 import BOOL, DWORD, HANDLE

assert sys.platform == "win32"

OUT_OF_TIME = 1  # the exit status, which faulthandler chooses
_EXTENDED_LIMITS, _LIMITS_EACH_PROCESS = 9, 0x100
_POINTER = ctypes.c_void_p

_create = kernel32.function("CreateJobObjectW", HANDLE, _POINTER, _POINTER)
_set = kernel32.function("SetInformationJobObject", BOOL, HANDLE, ctypes.c_int, _POINTER, DWORD)
_join = kernel32.function("AssignProcessToJobObject", BOOL, HANDLE, HANDLE)


def limit_memory(more_bytes: int) -> None:
    """Past that, Python raises MemoryError."""
    job, limit = _create(None, None), processes.anonymous_bytes() + more_bytes
    limits = job_object.ExtendedLimits(LimitFlags=_LIMITS_EACH_PROCESS, ProcessMemoryLimit=limit)
    _set(job, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits))
    _join(job, kernel32.current_process())


def limit_time(more_seconds: float) -> None:
    """In place of any earlier limit. It counts the time that passes, on a thread that needs no GIL.
    A job object's limit would leave out the time in the kernel."""
    faulthandler.dump_traceback_later(
        more_seconds, file=os.open(os.devnull, os.O_WRONLY), exit=True
    )
