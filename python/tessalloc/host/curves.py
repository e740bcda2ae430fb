"""The host log: the watchdog's samples of host memory, as JSON lines.

docs/formats.md has the format.
"""

import contextlib
import json
import re
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from tessalloc._os import files, handed_files
from tessalloc._support import outputs

VERSION = 1
SUFFIX = ".host"
SIZES = ("main", "workers", "slack", "page_cache", "shm", "limit")
_SIGNATURE = b'{"tessalloc_host"'
_LARGEST_FILE = 64 << 20
_HANDOVER_SECONDS = 1.0  # the watchdog of a job that has just ended takes a moment to notice


def _name(trace: Path, rank: str | None) -> Path:
    return Path(f"{trace}.rank{rank}{SUFFIX}" if rank else f"{trace}{SUFFIX}")


class Writer:
    """Takes the first name that holds no other kind of file, and that no other job is writing."""

    def __init__(self, trace: Path, run: int) -> None:
        deadline = time.monotonic() + _HANDOVER_SECONDS
        for name in outputs.numbered(trace):
            path = _name(name, outputs.rank())
            if not outputs.may_replace(path, _SIGNATURE):
                print(
                    f"tessalloc: warning: {path} is no host log that may be replaced, "
                    "so it is kept and the log gets the next number",
                    file=sys.stderr,
                )
                continue
            self._file = path.open("ab", buffering=0)
            if outputs.lock(self.fileno(), deadline):
                break
            self._file.close()
        self._file.truncate(0)
        self._size = 0
        self.add(tessalloc_host=VERSION, run=run)

    def __getstate__(self) -> tuple[int, int]:
        """On Windows it is pickled, for the watchdog's process."""
        return handed_files.handle_of(self.fileno()), self._size

    def __setstate__(self, state: tuple[int, int]) -> None:
        self._file = handed_files.appending_to(state[0])
        self._size = state[1]

    def fileno(self) -> int:
        return self._file.fileno()

    def add(self, **row: object) -> None:
        """The log ends where the disk fills up or someone else changes the file."""
        line = f"{json.dumps(row)}\n".encode()
        expected, self._size = self._size, -1
        with contextlib.suppress(OSError):
            if files.size(self.fileno()) == expected and self._file.write(line) == len(line):
                self._size = expected + len(line)


@dataclass
class Curves:
    run: int
    samples: list[dict[str, float]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def _figure(value: float) -> float:
    if not 0 <= value < 2**64:
        raise ValueError(f"{value} is no size or time")
    return value


def read(path: Path) -> Curves:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError(f"it is over {_LARGEST_FILE >> 20} MiB")
        lines = [line for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
        if lines and not lines[-1].rstrip().endswith("}"):  # cut short by a kill or a full disk
            lines.pop()
        header, *rows = map(json.loads, lines)
        if header["tessalloc_host"] > VERSION:
            raise ValueError("a later Tessalloc wrote it")
        curves = Curves(header["run"])
        for row in rows:
            if "warning" in row:
                curves.warnings.append(str(row["warning"]))
            else:
                curves.samples.append({key: _figure(row[key]) for key in ("seconds", *SIZES)})
        return curves
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"{path}: not a host log: {error}") from None


def beside(trace: Path, run: int) -> Curves | None:
    """That of the `tessalloc run` under which the trace was recorded, whatever its name."""
    for path in filter(Path.is_file, sorted(trace.parent.glob(f"*{SUFFIX}"))):
        with contextlib.suppress(OSError), path.open("rb") as file:
            if f'"run": {run}}}'.encode() in file.readline(200):
                return read(path)
    return None


def in_place_of(trace: Path) -> Curves | None:
    """The log itself, or all that a job without a GPU has left of that trace."""
    with contextlib.suppress(OSError):
        if trace.is_file() and trace.stat().st_size > 0:
            with trace.open("rb") as file:
                return read(trace) if _SIGNATURE in file.read(64) else None
        # The ranks of a job with GPUs write under other names, and their traces say more.
        if (trace.exists() and not trace.is_file()) or outputs.of_ranks(trace):
            return None
        names = [_name(trace, None), _name(trace, "0")]
        if ranked := re.fullmatch(r"(.*)\.rank(\d+)([^/]*)", str(trace)):
            names.append(_name(Path(ranked[1] + ranked[3]), ranked[2]))
        if logs := [name for name in names if name.is_file()]:
            return read(max(logs, key=lambda name: name.stat().st_mtime))
    return None
