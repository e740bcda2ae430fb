"""On Windows the GPU allocator and jemalloc stay off. docs/architecture.md says why."""

from tessalloc._os import IS_WINDOWS
from tessalloc._support.errors import TessallocError

IS_OFF = IS_WINDOWS
NOTICE = "on Windows only the host tools are on; the GPU allocator and jemalloc stay off"


def require(asker: str) -> None:
    if IS_OFF:
        raise TessallocError(f"{asker} is for the GPU allocator, which stays off on Windows")
