"""Pickled records in a sealed file in memory, which the kernel frees with its last user.

It holds the records, then where each starts, then their count.
"""

import array
import contextlib
import errno
import os
import pickle
import secrets
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from tessalloc._native import core
from tessalloc._os import sealed_files
from tessalloc._support.errors import TessallocError
from tessalloc.shared import receipts
from tessalloc.shared.records import Pickler

_WORD = 8
_CHUNK = 1 << 20
_SAVED_CHUNK = 1 << 28  # old protocols of pickle take no more than 4 GiB in one piece
_MARGIN = 48 << 20  # left for the process to raise its exception in

_Append = Callable[[memoryview], int]


class Pack:
    """Takes the descriptor over."""

    def __init__(self, descriptor: int) -> None:
        from multiprocessing import reduction

        reduction.register(Pack, Pack._reduce_for_multiprocessing)
        self.descriptor = descriptor
        weakref.finalize(self, sealed_files.close, descriptor).atexit = False
        self.name = sealed_files.name_of(descriptor)
        self.data = sealed_files.view(descriptor)
        count = self.data[-_WORD:].cast("Q")[0]
        self.starts = self.data[-_WORD * (count + 1) : -_WORD].cast("Q")
        _open.setdefault(self.name, self)

    def release_pickles(self) -> None:
        receipts.stop_keeping(self)

    def __deepcopy__(self, _memo: object) -> "Pack":
        return self

    def _reference(self) -> tuple[str, int, int]:
        return self.name, os.getpid(), self.descriptor

    def _reduce_for_multiprocessing(self) -> tuple[Any, ...]:
        """See Note [Pickles of a SharedList]."""
        from multiprocessing import context, parent_process

        if context.get_spawning_popen() is not None:  # the new process gets the descriptor
            return _inherit, (sealed_files.for_new_process(self.descriptor),)
        if parent_process() is None:  # a child may end before its message is read
            with contextlib.suppress(OSError, RuntimeError):  # out of descriptors or threads
                return _receive, (self._reference(), receipts.keep_until_read(self))
        return self.__reduce__()

    def __reduce__(self) -> tuple[Any, ...]:
        starts = range(0, len(self.data), _SAVED_CHUNK)
        chunks = [bytes(self.data[start : start + _SAVED_CHUNK]) for start in starts]
        return _restore, (self._reference(), chunks)


class LostPack(Pack):
    """What a reference gives once the records are gone. The pickle around it still loads."""

    name = ""

    def __init__(self) -> None:
        pass

    def __getattr__(self, attribute: str) -> Any:
        if attribute not in ("data", "starts"):
            raise AttributeError(attribute)
        raise TessallocError(
            "this SharedList is gone: its pickle was only a reference, and no process of this user "
            f"{sealed_files.REACH} held the list when that was loaded. To keep the records, use "
            "torch.save or pickle"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return LostPack, ()


_open: "weakref.WeakValueDictionary[str, Pack]" = weakref.WeakValueDictionary()


def _stop_short_of_the_limit() -> None:
    limit = min(core.host_limits(), key=lambda each: each.limit - each.used)
    if limit.limit - limit.used < _MARGIN + min(limit.limit // 50, 1 << 30):
        raise OSError(errno.ENOMEM, f"{limit.used >> 20} of {limit.limit >> 20} MiB are in use")


def _append_all(append: _Append, data: memoryview) -> None:
    while data:
        if not sealed_files.IS_REFUSED_AT_THE_LIMIT:
            _stop_short_of_the_limit()
        data = data[append(data[:_CHUNK]) :]


def _write(append: _Append, values: Iterable[object]) -> None:
    starts, pending, written = array.array("Q"), bytearray(), 0

    def flush(data: "bytearray | array.array[int]") -> None:
        try:
            _append_all(append, memoryview(data).cast("B"))
        except OSError as error:
            raise MemoryError(
                f"no room for a SharedList after {len(starts):,} records, {written >> 20} MiB: "
                f"{error.strerror}"
            ) from None

    pickler = Pickler()
    for record in values:
        try:
            packed = pickler.dumps(record)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise TypeError(f"record {len(starts)} cannot be pickled: {error}") from error
        starts.append(written + len(pending))
        pending += packed
        if len(pending) >= _CHUNK:
            flush(pending)
            written, pending = written + len(pending), bytearray()
    flush(pending + bytes(-(written + len(pending)) % _WORD))
    starts.append(len(starts))
    flush(starts)


def pack(records: Iterable[object]) -> Pack:
    return _seal(lambda append: _write(append, records))


def _seal(fill: Callable[[_Append], None]) -> Pack:
    return Pack(sealed_files.create(f"tessalloc-{secrets.token_hex(12)}", fill))


def _inherit(inherited: Any) -> Pack:
    return Pack(inherited.detach())


def _find(name: str, pid: int, number: int) -> Pack:
    """In that process under that number, or else in any other of this user's."""
    if here := _open.get(name):
        return here
    descriptor = sealed_files.find(name, pid, number)
    return LostPack() if descriptor is None else Pack(descriptor)


def _receive(reference: tuple[str, int, int], receipt: tuple[str, str]) -> Pack:
    try:
        return _find(*reference)
    finally:
        receipts.hand_in(*receipt)


def _restore(reference: tuple[str, int, int], chunks: list[bytes]) -> Pack:
    """The copy that is in memory already, or else a new one."""

    def fill(append: _Append) -> None:
        try:
            for chunk in chunks:
                _append_all(append, memoryview(chunk))
        except OSError as error:
            raise MemoryError(f"no room to load a SharedList: {error.strerror}") from None

    found = _find(*reference)
    return _seal(fill) if isinstance(found, LostPack) else found
