"""Permissions, locks and the identity of open files."""

import os
import sys
from pathlib import Path

SHARED_MEMORY = "/dev/shm"


def may_read(path: Path) -> bool:
    return os.access(path, os.R_OK)


def may_write(path: Path) -> bool:
    return os.access(path, os.W_OK)


def size(descriptor: int) -> int:
    return os.fstat(descriptor).st_size


def identity(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino


if sys.platform == "win32":
    import msvcrt
    from ctypes.wintypes import BOOL, DWORD, HANDLE

    from tessalloc._os.windows import kernel32

    _lock_file = kernel32.function("LockFile", BOOL, HANDLE, *[DWORD] * 4)
    _ERROR_LOCK_VIOLATION = 33
    _FAR_PAST_THE_END = (0, 1 << 30)  # since nobody else can read a byte that is locked

    PROGRAM_SUFFIXES: tuple[str, ...] = (".com", ".exe", ".bat", ".cmd")

    def may_execute(path: Path) -> bool:
        return path.suffix.lower() in PROGRAM_SUFFIXES

    def try_lock(descriptor: int) -> bool:
        """False if another process holds it. It lasts until this process closes the file."""
        try:
            _lock_file(msvcrt.get_osfhandle(descriptor), *_FAR_PAST_THE_END, 1, 0)
        except OSError as error:  # a network drive may have no locks
            return error.winerror != _ERROR_LOCK_VIOLATION
        return True

    def shared_memory_usage() -> tuple[int, int] | None:
        """Shared memory has no limit of its own here. It counts against the commit limit."""
        return None

else:
    import fcntl

    PROGRAM_SUFFIXES: tuple[str, ...] = ()

    def may_execute(path: Path) -> bool:
        return os.access(path, os.X_OK)

    def try_lock(descriptor: int) -> bool:
        """False if another process holds it. The lock is on the file, and survives a fork."""
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # Lustre and NFS may be mounted without locks
            return not isinstance(error, BlockingIOError)
        return True

    def shared_memory_usage() -> tuple[int, int] | None:
        """The bytes in use and the size, where there is a limit."""
        try:
            found = os.statvfs(SHARED_MEMORY)
        except OSError:
            return None
        used = (found.f_blocks - found.f_bavail) * found.f_frsize
        return (used, found.f_blocks * found.f_frsize) if found.f_blocks else None
