"""Progress on stderr, for work that turns out to be long."""

import io
import sys
import time
from pathlib import Path
from typing import Any

from tessalloc._os import files

_QUIET_SECONDS = 2


class Meter:
    def __init__(self, activity: str, total: int) -> None:
        self._activity, self._total = activity, total
        self._due = time.monotonic() + _QUIET_SECONDS
        self._bar: Any = None

    def show(self, done: int) -> None:
        done = min(done, self._total)
        if self._bar is not None:
            self._bar.update(done - self._bar.n)
        elif self._total and time.monotonic() >= self._due:
            from tqdm import tqdm  # here, since its import takes longer than most replays

            in_place = sys.stderr.isatty()  # a log gets whole lines
            self._bar = tqdm(
                desc=f"tessalloc: {self._activity}",
                total=self._total,
                initial=done,
                leave=False,
                mininterval=0.2 if in_place else 5,
                bar_format="{l_bar}{bar}|" if in_place else "{desc}: {percentage:.0f}%\n",
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class MeteredFile(io.FileIO):
    def __init__(self, path: Path) -> None:
        self._meter = Meter("reading", 0)
        super().__init__(path)
        self._meter = Meter("reading", files.size(self.fileno()))
        self._read = 0

    def readinto(self, buffer: Any, /) -> int:
        count = super().readinto(buffer) or 0
        self._read += count
        self._meter.show(self._read)
        return count

    def close(self) -> None:
        self._meter.close()
        super().close()
