"""Unpacks gzip, and refuses a file that swells as no recording does."""

import gzip
import io
from typing import IO, Any, cast

MAGIC = b"\x1f\x8b"
LARGEST_RATIO = 200
ALLOWANCE = 64 << 20  # unpacked bytes to which the ratio does not apply
_PIECE = 1 << 20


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
        self._ahead = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        self._ahead = self._ahead or self._read_ahead()
        count = min(len(buffer), len(self._ahead))
        buffer[:count], self._ahead = self._ahead[:count], self._ahead[count:]
        return count

    def _read_ahead(self) -> memoryview:
        """Past the allowance, so that a refusal does not wait for the far slower parsing."""
        data = bytearray()
        while len(data) <= ALLOWANCE and (piece := self._file.read(_PIECE)):
            data += piece
            self._unpacked += len(piece)
            if self._unpacked > max(ALLOWANCE, LARGEST_RATIO * self._packed.count):
                raise ValueError(
                    f"it unpacks to over the limit of {LARGEST_RATIO} times its size; "
                    "if that is right, gunzip it first"
                )
        return memoryview(data)


def unzipped(packed: IO[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_Unzipped(packed), _PIECE)
