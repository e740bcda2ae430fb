"""This process and its ancestors."""

import contextlib
import ctypes
import functools
import io
import os
import signal
import sys
from collections.abc import Callable
from ctypes import wintypes
from typing import NoReturn

from tessalloc._os.windows import kernel32
from tessalloc._os.windows.kernel32 import BOOL, DWORD, HANDLE

assert sys.platform == "win32"

_MOST_HANDLES = 1 << 24
_THIS_PROCESS_TOKEN, _TOKEN_USER, _LONGEST_SID = -4, 1, 68
_ERROR_INVALID_PARAMETER = 87
_SEM_NOGPFAULTERRORBOX = 2
_POINTER = ctypes.c_void_p


class _MemoryCounters(ctypes.Structure):
    c_name = "PROCESS_MEMORY_COUNTERS"
    _fields_ = [
        ("cb", DWORD),
        ("PageFaultCount", DWORD),
        *(
            (name, ctypes.c_size_t)
            for name in (
                *("PeakWorkingSetSize", "WorkingSetSize"),
                *("QuotaPeakPagedPoolUsage", "QuotaPagedPoolUsage"),
                *("QuotaPeakNonPagedPoolUsage", "QuotaNonPagedPoolUsage"),
                *("PagefileUsage", "PeakPagefileUsage"),
            )
        ),
    ]


_get_memory = kernel32.function("K32GetProcessMemoryInfo", BOOL, HANDLE, _POINTER, DWORD)
_get_times = kernel32.function("GetProcessTimes", BOOL, HANDLE, *[_POINTER] * 4)
_set_error_mode = kernel32.function("SetErrorMode", wintypes.UINT, wintypes.UINT, raises=False)
_local_free = kernel32.function("LocalFree", _POINTER, _POINTER, raises=False)
_get_token_information = kernel32.function(
    "GetTokenInformation", BOOL, HANDLE, ctypes.c_int, _POINTER, DWORD, _POINTER, library="advapi32"
)
_sid_to_text = kernel32.function(
    "ConvertSidToStringSidW", BOOL, _POINTER, _POINTER, library="advapi32"
)


def call_in_forked_child(function: Callable[[], object]) -> None:
    """Windows has no fork."""


def is_fork_without_exec() -> bool:
    return False


@functools.cache
def signals_blocked() -> contextlib.nullcontext[None]:
    """Windows delivers none to a thread of the program's."""
    return contextlib.nullcontext()


def user_id() -> str:
    """The user's security identifier, such as S-1-5-21-1-2-3-1001."""
    found = ctypes.create_string_buffer(16 + _LONGEST_SID)  # a TOKEN_USER, and the SID behind it
    _get_token_information(
        _THIS_PROCESS_TOKEN, _TOKEN_USER, found, len(found), ctypes.byref(DWORD())
    )
    text = ctypes.c_wchar_p()
    _sid_to_text(_POINTER.from_buffer(found), ctypes.byref(text))
    try:
        return str(text.value)
    finally:
        _local_free(text)


def parent_of(pid: int) -> int:
    """Windows keeps the id of a parent that has ended, and may give it to another process."""
    import psutil

    try:
        return int(psutil.Process(pid).ppid())
    except psutil.NoSuchProcess:
        raise FileNotFoundError(f"process {pid} has ended") from None


def identity(pid: int) -> str:
    """No other process has it, now or later. Raises FileNotFoundError if the process has ended."""
    ended = FileNotFoundError(f"process {pid} has ended")
    access = kernel32.PROCESS_QUERY_LIMITED_INFORMATION | kernel32.SYNCHRONIZE
    try:
        process = kernel32.open_process(access, False, pid)
    except OSError as error:
        raise ended if error.winerror == _ERROR_INVALID_PARAMETER else error from None
    try:
        if kernel32.wait_for(process, 0) != kernel32.WAIT_TIMEOUT:  # a handle keeps its id taken
            raise ended
        times = [ctypes.c_uint64() for _ in range(4)]
        _get_times(process, *map(ctypes.byref, times))
        return repr((pid, times[0].value))
    finally:
        kernel32.close_handle(process)


def _memory() -> _MemoryCounters:
    counters = _MemoryCounters()
    _get_memory(kernel32.current_process(), ctypes.byref(counters), ctypes.sizeof(counters))
    return counters


def anonymous_bytes() -> int:
    """The private memory that this process has committed."""
    return int(_memory().PagefileUsage)


def peak_resident_bytes() -> int:
    return int(_memory().PeakWorkingSetSize)


def open_file_limits() -> tuple[int, int]:
    """The limit on handles, which cannot be changed."""
    return _MOST_HANDLES, _MOST_HANDLES


def address_space_limit() -> int | None:
    return None


def forbid_core_dump() -> None:
    _set_error_mode(_SEM_NOGPFAULTERRORBOX)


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


def _end_at_once(status: int) -> NoReturn:
    """Without running any `finally` block or exit handler."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(ctypes.c_int(status).value)  # a crash has a status such as 0xC0000005


def become(command: list[str]) -> NoReturn:
    """Windows has no exec. This runs the command, and ends as it does."""
    from tessalloc._os.windows import launcher

    _end_at_once(launcher.run(command))


def run_beside(name: str, work: Callable[[int], None], descriptors: set[int]) -> None:
    """Runs `work` in a new process that keeps only stderr and these handles, once `become` has
    started its command. `work` must be picklable, and is given the id of the command's process."""
    from tessalloc._os.windows import launcher

    launcher.add_companion(name, work, descriptors)


def inherited(descriptor: int) -> int:
    """In the process of `run_beside`, its copy of a handle that was named there."""
    from tessalloc._os.windows import companion

    return companion.inheritance().handles[descriptor]
