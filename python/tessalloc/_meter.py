"""Progress on stderr, for work that turns out to be long."""

import io
import os
import sys
import time
from pathlib import Path
from typing import Any


class Meter:
    def __init__(self, activity: str, total: int) -> None:
        self._activity, self._total = activity, total
        self._in_place = sys.stderr.isatty()
        self._due = time.monotonic() + 2
        self._shown = False

    def show(self, done: int) -> None:
        if not self._total or (now := time.monotonic()) < self._due:
            return
        self._due, self._shown = now + (0.2 if self._in_place else 5), True
        line = f"tessalloc: {self._activity}: {min(done / self._total, 1):.0%}"
        print(line, end="\r" if self._in_place else "\n", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._shown and self._in_place:
            print("\x1b[K", end="", file=sys.stderr, flush=True)


class MeteredFile(io.FileIO):
    def __init__(self, path: Path) -> None:
        self._meter = Meter("reading", 0)
        super().__init__(path)
        self._meter = Meter("reading", os.fstat(self.fileno()).st_size)
        self._read = 0

    def readinto(self, buffer: Any, /) -> int:
        count = super().readinto(buffer) or 0
        self._read += count
        self._meter.show(self._read)
        return count

    def close(self) -> None:
        self._meter.close()
        super().close()
