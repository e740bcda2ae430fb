"""Loads the real psutil in its own place, and mends the three answers that wine gets wrong."""

import _winapi
import ctypes
import importlib.util
import sys
from ctypes.wintypes import DWORD
from importlib.machinery import PathFinder
from pathlib import Path

elsewhere = [each for each in sys.path if Path(each) != Path(__file__).parent]
spec = PathFinder.find_spec("psutil", elsewhere)
psutil = sys.modules["psutil"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(psutil)
platform = psutil._psplatform
kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
real_pids, real_cpu_times = platform.pids, platform.Process.cpu_times


def pids():
    """psutil gives the lowest id no parent, since on Windows that is the idle process."""
    return [0, *real_pids()]


@platform.memoize_when_activated  # which `oneshot` expects
def exe(process):
    """psutil uses an undocumented call, which wine lacks."""
    name = ctypes.create_unicode_buffer(1 << 15)
    try:
        handle = _winapi.OpenProcess(0x1000, False, process.pid)
    except OSError:
        raise psutil.NoSuchProcess(process.pid) from None
    try:
        if not kernel32.QueryFullProcessImageNameW(handle, 0, name, ctypes.byref(DWORD(len(name)))):
            raise ctypes.WinError(ctypes.get_last_error())
    finally:
        _winapi.CloseHandle(handle)
    return name.value


@platform.wrap_exceptions
def cpu_times(process):
    """Wine answers GetProcessTimes with the caller's times. Its list of all processes is right."""
    entry, at = process._proc_info(), platform.pinfo_map
    times = {"user": entry[at["user_time"]], "system": entry[at["kernel_time"]]}
    return real_cpu_times(process)._replace(**times)


platform.pids, platform.Process.exe, platform.Process.cpu_times = pids, exe, cpu_times
