"""The watchdog's record of the host's memory, as JSON lines. docs/replay.md has the format."""

import contextlib
import glob
import json
import os
from dataclasses import dataclass, field
from pathlib import Path

VERSION = 1
SUFFIX = ".host"
SIZES = ("main", "workers", "slack", "page_cache", "shm", "limit")
_LARGEST_FILE = 64 << 20


class Writer:
    def __init__(self, trace: Path, run: int) -> None:
        rank = os.environ.get("RANK", "")
        infix = f".rank{rank}" if rank.isdecimal() else ""
        path = Path(f"{trace}{infix}{SUFFIX}")
        try:
            self._file = path.open("wb", buffering=0)
        except OSError as error:
            raise ValueError(f"--record: cannot write {path}: {error.strerror}") from None
        self.add(tessalloc_host=VERSION, run=run)

    def fileno(self) -> int:
        return self._file.fileno()

    def add(self, **row: object) -> None:
        with contextlib.suppress(OSError):  # a full disk must not end the watch
            self._file.write(f"{json.dumps(row)}\n".encode())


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
        raise ValueError(f"{path}: not a record of the host's memory: {error}") from None


def beside(trace: Path, run: int) -> Curves | None:
    """That run's, which all its ranks share."""
    for path in sorted(trace.parent.glob(f"*{SUFFIX}")):
        with contextlib.suppress(OSError), path.open("rb") as file:
            if f'"run": {run}}}'.encode() in file.readline(200):
                return read(path)
    return None


def in_place_of(trace: Path) -> Curves | None:
    """The record itself, or all that a job without a GPU has left of that trace."""
    with contextlib.suppress(OSError):
        if trace.is_file():
            with trace.open("rb") as file:
                return read(trace) if b'{"tessalloc_host"' in file.read(64) else None
    # The ranks of a job with GPUs write under other names, and their traces say more.
    has_ranks = any(trace.parent.glob(f"{glob.escape(trace.stem)}.rank*{trace.suffix}"))
    record = Path(f"{trace}{SUFFIX}")
    return read(record) if record.exists() and not (trace.exists() or has_ranks) else None
