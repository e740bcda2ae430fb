"""This process and its ancestors."""

import _winapi
import contextlib
import ctypes
import errno
import functools
import io
import msvcrt
import os
import signal
import sys
from collections.abc import Callable
from ctypes.wintypes import BOOL, DWORD, HANDLE

from tessalloc._os.windows import kernel32, security

assert sys.platform == "win32"

QUERY_AND_WAIT = 0x1000 | _winapi.SYNCHRONIZE  # the first is PROCESS_QUERY_LIMITED_INFORMATION
_MOST_HANDLES = 1 << 24
_ERROR_INVALID_PARAMETER = 87
# ERROR_NOT_ENOUGH_MEMORY, ERROR_OUTOFMEMORY, ERROR_NO_SYSTEM_RESOURCES, ERROR_PAGEFILE_QUOTA,
# ERROR_COMMITMENT_LIMIT and ERROR_NOT_ENOUGH_QUOTA.
_NO_ROOM = (8, 14, 1450, 1454, 1455, 1816)
_POINTER = ctypes.c_void_p


class _MemoryCounters(ctypes.Structure):
    c_name = "PROCESS_MEMORY_COUNTERS"
    _fields_ = [
        ("cb", DWORD),
        ("PageFaultCount", DWORD),
        ("PeakWorkingSetSize", ctypes.c_size_t),
        ("WorkingSetSize", ctypes.c_size_t),
        ("PoolUsages", ctypes.c_size_t * 4),
        ("PagefileUsage", ctypes.c_size_t),
        ("PeakPagefileUsage", ctypes.c_size_t),
    ]


_get_memory = kernel32.function("K32GetProcessMemoryInfo", BOOL, HANDLE, _POINTER, DWORD)
_get_times = kernel32.function("GetProcessTimes", BOOL, HANDLE, *[_POINTER] * 4)


def call_in_forked_child(function: Callable[[], object]) -> None:
    """Windows has no fork."""


def is_fork_without_exec() -> bool:
    return False


@functools.cache
def signals_blocked() -> contextlib.nullcontext[None]:
    """Windows delivers none to a thread of the program's."""
    return contextlib.nullcontext()


def user_id() -> str:
    return security.user()


def parent_of(pid: int) -> int:
    """Windows keeps the id of a parent that has ended, and may give it to another process."""
    import psutil

    try:
        return int(psutil.Process(pid).ppid())
    except psutil.NoSuchProcess:
        raise FileNotFoundError(f"process {pid} has ended") from None


def has_ended(handle: int) -> bool:
    return _winapi.WaitForSingleObject(handle, 0) != _winapi.WAIT_TIMEOUT


def identity(pid: int) -> str:
    """No other process has it, now or later. Raises FileNotFoundError if the process has ended."""
    ended = FileNotFoundError(f"process {pid} has ended")
    try:
        process = _winapi.OpenProcess(QUERY_AND_WAIT, False, pid)
    except OSError as error:
        raise ended if error.winerror == _ERROR_INVALID_PARAMETER else error from None
    try:
        if has_ended(process):  # a handle keeps its id taken
            raise ended
        times = [ctypes.c_uint64() for _ in range(4)]
        _get_times(process, *map(ctypes.byref, times))
        return repr((pid, times[0].value))
    finally:
        _winapi.CloseHandle(process)


def _memory() -> _MemoryCounters:
    counters = _MemoryCounters()
    _get_memory(_winapi.GetCurrentProcess(), ctypes.byref(counters), ctypes.sizeof(counters))
    return counters


def anonymous_bytes() -> int:
    """The private memory that this process has committed."""
    return int(_memory().PagefileUsage)


def peak_resident_bytes() -> int:
    return int(_memory().PeakWorkingSetSize)


def is_refusal_of_memory(error: OSError) -> bool:
    return error.winerror in _NO_ROOM or error.errno == errno.ENOMEM


def open_file_limits() -> tuple[int, int]:
    """The limit on handles, which cannot be changed."""
    return _MOST_HANDLES, _MOST_HANDLES


def address_space_limit() -> int | None:
    return None


def forbid_core_dump() -> None:
    msvcrt.SetErrorMode(msvcrt.SEM_NOGPFAULTERRORBOX)


def signal_name(number: int) -> str | None:
    """No exit status stands for a signal here."""
    return None


def prepare_streams_of_command() -> None:
    """A file or pipe gets the same bytes as on Linux. Python would use the ANSI code page, which
    lacks most letters. A console is given Unicode either way."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
            encoding = None if os.environ.get("PYTHONIOENCODING") else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace", newline="\n")


def end_on_interrupt() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def write_to_stderr(text: str) -> None:
    """In one piece, and at once. A closed stderr is no error."""
    # Not by os.write, since a console would read the bytes in its own code page.
    if stream := sys.__stderr__:
        with contextlib.suppress(OSError, ValueError):
            stream.write(text)
            stream.flush()
