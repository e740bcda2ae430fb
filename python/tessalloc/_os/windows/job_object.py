"""A job object that ends its processes when the last handle to it closes, until it lets them go."""

import contextlib
import ctypes
import sys
from ctypes import wintypes

from tessalloc._os.windows import kernel32
from tessalloc._os.windows.kernel32 import BOOL, DWORD, HANDLE

assert sys.platform == "win32"

_EXTENDED_LIMITS = 9
_BREAKAWAY_OK, _KILL_ON_JOB_CLOSE = 0x800, 0x2000
_ATTRIBUTE_JOB_LIST = 0x2000D
_EXTENDED_STARTUPINFO_PRESENT = 0x80000
_STARTF_USESTDHANDLES = 0x100
_STANDARD_HANDLES = (-10, -11, -12)
_HANDLE_FLAG_INHERIT = 1
_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t


class ExtendedLimits(ctypes.Structure):
    c_name = "JOBOBJECT_EXTENDED_LIMIT_INFORMATION"
    _fields_ = [
        ("UserTimeLimits", ctypes.c_int64 * 2),
        ("LimitFlags", DWORD),
        ("WorkingSetSizes", _SIZE * 2),
        ("ActiveProcessLimit", DWORD),
        ("Affinity", _SIZE),
        ("PriorityClass", DWORD),
        ("SchedulingClass", DWORD),
        ("IoInfo", ctypes.c_uint64 * 6),
        ("ProcessMemoryLimit", _SIZE),
        ("JobMemoryLimit", _SIZE),
        ("PeakProcessMemoryUsed", _SIZE),
        ("PeakJobMemoryUsed", _SIZE),
    ]


class _Startup(ctypes.Structure):
    c_name = "STARTUPINFOEXW"
    _fields_ = [
        ("cb", DWORD),
        ("Names", _POINTER * 3),
        ("Window", DWORD * 7),
        ("dwFlags", DWORD),
        ("wShowWindow", wintypes.WORD),
        ("cbReserved2", wintypes.WORD),
        ("lpReserved2", _POINTER),
        ("StandardHandles", HANDLE * 3),
        ("lpAttributeList", _POINTER),
    ]


class _Started(ctypes.Structure):
    c_name = "PROCESS_INFORMATION"
    _fields_ = [
        ("hProcess", HANDLE),
        ("hThread", HANDLE),
        ("dwProcessId", DWORD),
        ("dwThreadId", DWORD),
    ]


_function = kernel32.function
_create = _function("CreateJobObjectW", HANDLE, _POINTER, _POINTER)
_set = _function("SetInformationJobObject", BOOL, HANDLE, ctypes.c_int, _POINTER, DWORD)
_standard_handle = _function("GetStdHandle", HANDLE, DWORD, raises=False)
_set_handle_flags = _function("SetHandleInformation", BOOL, HANDLE, DWORD, DWORD, raises=False)
_new_attributes = _function(
    "InitializeProcThreadAttributeList", BOOL, _POINTER, DWORD, DWORD, _POINTER
)
_set_attribute = _function(
    "UpdateProcThreadAttribute", BOOL, _POINTER, DWORD, _SIZE, _POINTER, _SIZE, _POINTER, _POINTER
)
_create_process = _function("CreateProcessW", BOOL, *[_POINTER] * 4, BOOL, DWORD, *[_POINTER] * 4)


class JobObject:
    def __init__(self) -> None:
        self.handle = HANDLE(_create(None, None))
        self._limit(_BREAKAWAY_OK | _KILL_ON_JOB_CLOSE)

    def _limit(self, flags: int) -> None:
        limits = ExtendedLimits(LimitFlags=flags)
        _set(self.handle, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits))

    def start(self, command_line: str) -> tuple[int, int]:
        """Returns the handle and id of a process with our console, streams and environment.

        It is a member from its birth. With `subprocess` it would join later, and be left behind if
        this process were killed in between.
        """
        size = _SIZE()
        with contextlib.suppress(OSError):  # which is how it gives the size
            _new_attributes(None, 1, 0, ctypes.byref(size))
        attributes = ctypes.create_string_buffer(size.value)
        _new_attributes(attributes, 1, 0, ctypes.byref(size))
        jobs = ctypes.byref(self.handle), ctypes.sizeof(self.handle)
        _set_attribute(attributes, 0, _ATTRIBUTE_JOB_LIST, *jobs, None, None)

        startup = _Startup(cb=ctypes.sizeof(_Startup), dwFlags=_STARTF_USESTDHANDLES)
        startup.lpAttributeList = ctypes.addressof(attributes)
        for index, stream in enumerate(map(_standard_handle, _STANDARD_HANDLES)):
            _set_handle_flags(stream, _HANDLE_FLAG_INHERIT, _HANDLE_FLAG_INHERIT)  # if it is open
            startup.StandardHandles[index] = stream

        started, line = _Started(), ctypes.create_unicode_buffer(command_line)
        flags, out = _EXTENDED_STARTUPINFO_PRESENT, map(ctypes.byref, (startup, started))
        _create_process(None, line, None, None, True, flags, None, None, *out)
        kernel32.close_handle(started.hThread)
        return started.hProcess, started.dwProcessId

    def let_go(self) -> None:
        """What the command has left running, such as a server or an upload, stays."""
        self._limit(_BREAKAWAY_OK)
