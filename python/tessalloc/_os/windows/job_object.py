"""Job objects, for the launcher and the watchdog. None is the innermost one around this process."""

import sys
from typing import Any

import pywintypes
import win32job

assert sys.platform == "win32"

_LIMITS = win32job.JobObjectExtendedLimitInformation


def _call(function: Any, *arguments: object) -> Any:
    try:
        return function(*arguments)
    except pywintypes.error as error:  # which is no OSError
        raise OSError(None, error.strerror, None, error.winerror) from None


def limits_of(job: int | None) -> Any:
    """A dict in the shape of JOBOBJECT_EXTENDED_LIMIT_INFORMATION."""
    return _call(win32job.QueryInformationJobObject, job, _LIMITS)


def processes_in(job: int | None) -> list[int]:
    """With those of the job objects that are nested in it."""
    return list(
        _call(win32job.QueryInformationJobObject, job, win32job.JobObjectBasicProcessIdList)
    )


def _set_flags(job: int, flags: int) -> None:
    limits = limits_of(job)
    limits["BasicLimitInformation"]["LimitFlags"] = flags | win32job.JOB_OBJECT_LIMIT_BREAKAWAY_OK
    _call(win32job.SetInformationJobObject, job, _LIMITS, limits)


def create() -> int:
    """Its processes end when the last handle to it closes, until `let_go`."""
    job: int = _call(win32job.CreateJobObject, None, "").Detach()
    _set_flags(job, win32job.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE)
    return job


def let_go(job: int) -> None:
    """What the command has left running, such as a server or an upload, stays."""
    _set_flags(job, 0)
