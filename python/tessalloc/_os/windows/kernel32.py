"""Declares the functions of Windows that Python's `_winapi` lacks.

The job's processes cannot take them from pywin32, since `tessalloc run` also serves the Python of
another environment, which has none of our dependencies.
"""

import ctypes
import functools
import sys
from typing import Any

assert sys.platform == "win32"


@functools.cache
def _library(name: str) -> ctypes.WinDLL:
    # Not ctypes.windll, whose prototypes are shared with the rest of the program.
    return ctypes.WinDLL(name, use_last_error=True)


def _raise_if_zero(result: Any, *_call: Any) -> Any:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def function(
    name: str, result: Any, *parameters: Any, library: str = "kernel32", raises: bool = True
) -> Any:
    """With `raises`, a result of zero or NULL becomes the OSError for GetLastError."""
    found = _library(library)[name]
    found.restype, found.argtypes = result, parameters
    if raises:
        found.errcheck = _raise_if_zero
    return found
