"""Turns what `torch.cuda.memory._dump_snapshot` has pickled into a recording."""

import reprlib
from collections.abc import Iterator
from typing import Any

from tessalloc.traces import history
from tessalloc.traces.events import LARGEST_NUMBER, Recording
from tessalloc.traces.history import Entry


def _number(entry: dict[str, Any], key: str, default: int | None = None) -> int:
    value = entry.get(key, default)
    if not isinstance(value, int) or not 0 <= value <= LARGEST_NUMBER:
        raise ValueError(f"`{key}` is missing or not a whole number")
    return value


def _records(value: object, name: str) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise ValueError(f"not a PyTorch snapshot: `{name}` is not a list of records")
    return value


def _final_blocks(segments: list[dict[str, Any]]) -> Iterator[Entry]:
    """Those that were live when the snapshot was taken."""
    for segment in segments:
        address = _number(segment, "address")
        for block in _records(segment.get("blocks"), "blocks"):
            size = _number(block, "size")
            if block.get("state") != "inactive":
                requested, stream = (
                    _number(block, "requested_size", size),
                    _number(segment, "stream", 0),
                )
                yield Entry(history.FINAL, address, requested, stream, block.get("frames"))
            address += size


def _entries(entries: list[dict[str, Any]]) -> Iterator[Entry]:
    # Memory is reusable once a free completes; that waits for record_stream, which is not logged.
    completions = any(entry.get("action") == "free_completed" for entry in entries)
    free = "free_completed" if completions else "free_requested"
    for index, entry in enumerate(entries):
        action, time = entry.get("action"), entry.get("time_us")
        if action not in ("alloc", free, "oom"):
            continue
        try:
            yield Entry(
                history.FREE if action == free else action,
                0 if action == "oom" else _number(entry, "addr"),
                _number(entry, "size", 0 if action == "oom" else None),
                _number(entry, "stream", 0),
                entry.get("frames"),
                time if isinstance(time, int) and 0 < time <= LARGEST_NUMBER else 0,
            )
        except ValueError as error:
            raise ValueError(f"entry {index} of the history: {error}") from None


def convert(snapshot: object, device: int | None) -> Recording:
    """Nothing here bounds the work. See Note [Untrusted pickles]."""
    if isinstance(snapshot, list):  # from torch.cuda.memory_snapshot()
        snapshot = {"segments": snapshot}
    if not isinstance(snapshot, dict) or not {"segments", "device_traces"} & snapshot.keys():
        raise ValueError("not a PyTorch snapshot: it has neither `segments` nor `device_traces`")
    segments, histories = snapshot.get("segments", []), snapshot.get("device_traces", [])
    if not isinstance(histories, list):
        raise ValueError("not a PyTorch snapshot: `device_traces` is not a list")
    segments = _records(segments, "segments")

    used = {_number(segment, "device", 0) for segment in segments}
    used |= {index for index, history in enumerate(histories) if history}
    if device is None and len(used) <= 1:
        device = min(used, default=0)
    elif device not in used:
        listed = reprlib.repr(sorted(used)) if len(used) > 64 else sorted(used)
        raise ValueError(f"the snapshot holds devices {listed}; choose one with --device")
    assert device is not None
    entries = _records(histories[device], "device_traces") if device < len(histories) else []
    segments = [segment for segment in segments if segment.get("device", 0) == device]
    return history.convert(list(_entries(entries)), list(_final_blocks(segments)), bool(segments))
