"""`tessalloc replay`: runs a recording through the allocator's policy on a model of the driver."""

import ctypes
import gzip
import io
import math
import zlib
from pathlib import Path
from typing import Any, cast

from tessalloc import _core
from tessalloc.recording import LARGEST_BLOCK, Recording
from tessalloc.snapshot import read_snapshot
from tessalloc.trace import read_trace

_GZIP_MAGIC = b"\x1f\x8b"
_PICKLE_MAGIC = b"\x80"


def load(path: Path, device: int | None = None) -> Recording:
    """Reads a trace or a snapshot, gzipped or not, whatever its name."""
    try:
        with path.open("rb") as raw:
            zipped = raw.peek(2).startswith(_GZIP_MAGIC)
            file = cast(io.BufferedReader, gzip.GzipFile(fileobj=raw)) if zipped else raw
            if file.peek(1).startswith(_PICKLE_MAGIC):
                recording = read_snapshot(file, device)
            else:
                recording = read_trace(io.TextIOWrapper(file, "utf-8-sig", errors="replace"))
    except (OSError, EOFError, zlib.error, ValueError) as error:
        raise ValueError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    if recording.peak_live_bytes == 0:
        raise ValueError(f"{path}: it holds no allocation")
    return recording


def parse_capacity(text: str | None, peak_live_bytes: int) -> int:
    """A size, a multiple of the live peak such as `1.02x`, or by default a roomy device."""
    if text is None:
        return min(max(80 << 30, 16 * peak_live_bytes), LARGEST_BLOCK)
    clean = text.strip().lower()
    try:
        if clean.endswith("x"):
            capacity = math.floor(float(clean[:-1]) * peak_live_bytes)
        else:
            capacity = _core.parse_size(clean)
    except (ValueError, OverflowError):
        capacity = 0
    if not 0 < capacity <= LARGEST_BLOCK:
        raise ValueError(
            f"bad capacity {text!r}: write a size such as 12GiB, or a multiple of the live peak "
            "such as 1.02x, above zero and up to 1 PiB"
        )
    return capacity


def replay(recording: Recording, capacity: int, pending_steps: int = 0) -> dict[str, Any]:
    """Stops at the first request that does not fit. Settings come from TESSALLOC_CONF."""
    served, stats = ctypes.c_size_t(), _core.Stats()
    status = _core.library().tessalloc_replay(
        recording.words.buffer_info()[0],
        len(recording),
        None,
        capacity,
        pending_steps,
        ctypes.byref(served),
        ctypes.byref(stats),
        ctypes.sizeof(stats),
    )
    failure = None
    if status == _core.OUT_OF_MEMORY:
        failure = {
            "event": served.value + 1,
            "epoch": recording.marks_before(served.value, "epoch") + 1,
            "step": recording.marks_before(served.value, "step") + 1,
            "requested_bytes": recording.size_at(served.value),
        }
    else:
        _core.check(status)
    return {
        "fits": failure is None,
        "capacity_bytes": capacity,
        "events": len(recording),
        **stats.figures(),
        "peak_live_bytes": recording.peak_live_bytes,  # of all of it, even past a failure
        "failure": failure,
    }


def describe(result: dict[str, Any]) -> str:
    def mib(size: int) -> str:
        return f"{size / 2**20:,.1f} MiB"

    def against_live(key: str) -> str:
        return f"{mib(result[key])} ({result[key] / result['peak_live_bytes']:.3f}x)"

    verdict = "yes"
    if failure := result["failure"]:
        verdict = (
            f"no: {mib(failure['requested_bytes'])} was refused in epoch {failure['epoch']}, "
            f"step {failure['step']}, with {mib(result['live_bytes'])} live"
        )
    rows = {
        "fits": verdict,
        "capacity": against_live("capacity_bytes"),
        "peak live": mib(result["peak_live_bytes"]),
        "peak reserved": against_live("peak_reserved_bytes"),
        "remapped": mib(result["remapped_bytes"]),
        "unmapped": mib(result["unmapped_bytes"]),
        "driver calls": f"{result['driver_calls']:,}",
        "host waits": f"{result['host_waits']:,}",
    }
    return "\n".join(f"{name:<15}{value}" for name, value in rows.items())
