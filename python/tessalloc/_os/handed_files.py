"""Hands an open file to the process of `launcher.run_beside`."""

import os
import sys
from io import FileIO

if sys.platform == "win32":
    import msvcrt

    def handle_of(descriptor: int) -> int:
        return msvcrt.get_osfhandle(descriptor)

    def appending_to(handle: int) -> FileIO:
        return FileIO(msvcrt.open_osfhandle(handle, os.O_APPEND), "ab")

else:

    def handle_of(descriptor: int) -> int:
        return descriptor

    def appending_to(handle: int) -> FileIO:
        return FileIO(handle, "ab")
