"""Reads a snapshot in a child process, which has limits on memory and time.

Note [Untrusted pickles]
A pickle that names no global runs no code. But a few bytes of one can still make the unpickler fill
the memory, hash for years or overflow its stack, and shared references can make the walk over the
result as long. So the child does both, and sends only the recording back.
"""

import gc
import io
import pickle
import subprocess
import sys
from typing import IO, NoReturn

from tessalloc._native import core
from tessalloc._os import confinement, processes
from tessalloc._support.sizes import format_size
from tessalloc.traces import snapshot
from tessalloc.traces.events import LARGEST_FILE, TOO_LARGE, Recording

_PROGRAM = f"import sys; sys.path[:] = sys.argv[3:]; import {__name__} as this; this.main()"
_BEGINNING = b"\0tessalloc\0"  # of the answer, since a `sitecustomize` may print before it
# A sound snapshot takes up to about 15 times its size, and a tenth of these times.
_BYTES_ANYWAY, _BYTES_PER_BYTE = 256 << 20, 40
_SECONDS_ANYWAY, _UNPICKLING_SECONDS_PER_MIB, _CONVERTING_SECONDS_PER_MIB = 2, 0.25, 2


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        # Every way for a pickle to call something starts by looking it up here.
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, and a snapshot is plain data")


def _unpickle(data: bytes) -> object:
    try:
        return _DataUnpickler(io.BytesIO(data)).load()
    except MemoryError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        cause = str(error)[:200] or type(error).__name__
        raise ValueError(f"cannot read the snapshot: {cause}") from None


def _answer(device: int | None, free_bytes: int) -> bytes:
    """A pickle of the recording, or of the reason why there is none."""
    data = sys.stdin.buffer.read()
    mib = len(data) / 2**20
    allowed = min(_BYTES_ANYWAY + _BYTES_PER_BYTE * len(data), max(free_bytes, _BYTES_ANYWAY))
    confinement.limit_memory(allowed)
    try:
        confinement.limit_time(_SECONDS_ANYWAY + _UNPICKLING_SECONDS_PER_MIB * mib)
        content = _unpickle(data)
        del data
        confinement.limit_time(_SECONDS_ANYWAY + _CONVERTING_SECONDS_PER_MIB * mib)
        return pickle.dumps(snapshot.convert(content, device), pickle.HIGHEST_PROTOCOL)
    except ValueError as error:
        return pickle.dumps(str(error))
    except MemoryError:
        content = None  # which makes room for the answer
    why = "is all that is free" if allowed == free_bytes else "no sound snapshot of its size does"
    return pickle.dumps(
        f"cannot read the snapshot: it needs more memory than the limit of {format_size(allowed)}, "
        f"which {why}"
    )


def main() -> None:
    processes.end_on_interrupt()
    processes.forbid_core_dump()
    gc.disable()  # which would walk the growing data again and again
    with sys.stdout.buffer as output:
        output.write(_BEGINNING)
        output.flush()
        output.write(_answer(int(sys.argv[1]) if sys.argv[1] else None, int(sys.argv[2])))


def _whole(file: IO[bytes]) -> bytes:
    data = io.BytesIO()
    while chunk := file.read(1 << 24):
        if data.tell() + len(chunk) > LARGEST_FILE:
            raise ValueError(TOO_LARGE)
        data.write(chunk)
    return data.getvalue()


def read(file: IO[bytes], device: int | None) -> Recording:
    data = _whole(file)
    free_bytes = min(each.limit - each.used for each in core.host_limits()) - len(data)
    arguments = ["" if device is None else device, free_bytes, *sys.path]
    command = [sys.executable, "-c", _PROGRAM, *map(str, arguments)]
    child = subprocess.run(command, input=data, stdout=subprocess.PIPE)
    _, has_begun, answer = child.stdout.partition(_BEGINNING)
    if not has_begun:
        raise ValueError(f"the snapshot's reader did not start: status {child.returncode}")
    if child.returncode == confinement.OUT_OF_TIME:
        raise ValueError(
            "cannot read the snapshot: it takes longer than the limit for its size, which no sound "
            "snapshot does"
        )
    if child.returncode:
        raise ValueError(
            f"cannot read the snapshot: its reader crashed with status {child.returncode}, as it "
            "does on data that is nested past the limit of its stack"
        )
    found: Recording | str = pickle.loads(answer)
    if isinstance(found, str):
        raise ValueError(found)
    return found
