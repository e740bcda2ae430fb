"""Unpacks gzip, and refuses a file that swells as no recording does."""

import gzip
import io
from typing import IO, Any, cast

MAGIC = b"\x1f\x8b"
LARGEST_RATIO = 200
ALLOWANCE = 64 << 20  # unpacked bytes to which the ratio does not apply


class _Counted:
    """A pipe cannot tell its position."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.count = 0

    def read(self, size: int) -> bytes:
        data = self._file.read(size)
        self.count += len(data)
        return data


class _Unzipped(io.RawIOBase):
    def __init__(self, packed: IO[bytes]) -> None:
        self._packed = _Counted(packed)
        self._file = gzip.GzipFile(fileobj=cast(IO[bytes], self._packed), mode="rb")
        self._unpacked = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        count = self._file.readinto(buffer)
        self._unpacked += count
        if self._unpacked > max(ALLOWANCE, LARGEST_RATIO * self._packed.count):
            raise ValueError(
                f"it unpacks to over the limit of {LARGEST_RATIO} times its size; "
                "if that is right, gunzip it first"
            )
        return count


def unzipped(packed: IO[bytes]) -> io.BufferedReader:
    """It reads ahead past the allowance, so that a refusal does not wait for the slower parsing."""
    return io.BufferedReader(_Unzipped(packed), ALLOWANCE + (1 << 20))
