"""Starts a process that is a member of a job object from its birth.

Neither `subprocess` nor pywin32 can. With those it would join later, and be left behind if the
launcher were killed in between. Nor may the launcher join first: the process would then also be in
the job object of tessalloc.exe or a venv's python.exe, which ends what the command leaves behind.
"""

import _winapi
import contextlib
import ctypes
import sys
from ctypes.wintypes import BOOL, DWORD, HANDLE

from tessalloc._os.windows import kernel32

assert sys.platform == "win32"

_ATTRIBUTE_JOB_LIST = 0x2000D
_EXTENDED_STARTUPINFO_PRESENT = 0x80000
_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t


class _Startup(ctypes.Structure):
    c_name = "STARTUPINFOEXW"
    _fields_ = [("cb", DWORD), ("Defaults", _POINTER * 12), ("lpAttributeList", _POINTER)]


class _Started(ctypes.Structure):
    c_name = "PROCESS_INFORMATION"
    _fields_ = [
        ("hProcess", HANDLE),
        ("hThread", HANDLE),
        ("dwProcessId", DWORD),
        ("dwThreadId", DWORD),
    ]


_new_attributes = kernel32.function(
    "InitializeProcThreadAttributeList", BOOL, _POINTER, DWORD, DWORD, _POINTER
)
_set_attribute = kernel32.function(
    "UpdateProcThreadAttribute", BOOL, _POINTER, DWORD, _SIZE, _POINTER, _SIZE, _POINTER, _POINTER
)
_create_process = kernel32.function(
    "CreateProcessW", BOOL, *[_POINTER] * 4, BOOL, DWORD, *[_POINTER] * 4
)


def start_in(job: int, command_line: str) -> tuple[int, int]:
    """Returns the handle and id of a process with our console, streams and environment."""
    size, jobs = _SIZE(), (HANDLE * 1)(job)
    with contextlib.suppress(OSError):  # which is how it gives the size
        _new_attributes(None, 1, 0, ctypes.byref(size))
    attributes = ctypes.create_string_buffer(size.value)
    _new_attributes(attributes, 1, 0, ctypes.byref(size))
    _set_attribute(attributes, 0, _ATTRIBUTE_JOB_LIST, jobs, ctypes.sizeof(jobs), None, None)

    startup = _Startup(cb=ctypes.sizeof(_Startup), lpAttributeList=ctypes.addressof(attributes))
    started, line = _Started(), ctypes.create_unicode_buffer(command_line)
    flags, out = _EXTENDED_STARTUPINFO_PRESENT, map(ctypes.byref, (startup, started))
    _create_process(None, line, None, None, True, flags, None, None, *out)
    _winapi.CloseHandle(started.hThread)
    return started.hProcess, started.dwProcessId
