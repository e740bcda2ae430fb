"""Permissions, locks and the identity of open files."""

import fcntl
import os
from pathlib import Path

SHARED_MEMORY = "/dev/shm"


def may_read(path: Path) -> bool:
    return os.access(path, os.R_OK)


def may_write(path: Path) -> bool:
    return os.access(path, os.W_OK)


def may_execute(path: Path) -> bool:
    return os.access(path, os.X_OK)


def size(descriptor: int) -> int:
    return os.fstat(descriptor).st_size


def identity(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino


def try_lock(descriptor: int) -> bool:
    """False if another process holds it. The lock is on the file itself, and survives a fork."""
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
