"""A list that all processes read from one copy."""

import operator
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar, overload

from tessalloc.shared import pack, saving
from tessalloc.shared.pack import LostPack, Pack

T = TypeVar("T")


class SharedList(Sequence[T]):
    """A read-only sequence of picklable records, packed once in shared memory.

    Each read unpickles a fresh copy, so changing what it returns changes nothing here.
    """

    _pack: Pack

    def __init__(self, iterable: Iterable[T] = ()) -> None:
        self._pack = iterable._pack if isinstance(iterable, SharedList) else pack.pack(iterable)

    @classmethod
    def once(cls, key: str, build: Callable[[], Iterable[T]]) -> "SharedList[T]":
        """One process of this job on this machine calls `build`; the others wait for its list."""
        from tessalloc.shared import once

        shared = cls.__new__(cls)
        shared._pack = once.obtain(key, lambda: SharedList(build())._pack, build)
        return shared

    @property
    def nbytes(self) -> int:
        """The size of the one packed copy."""
        return len(self._pack.data)

    def release_pickles(self) -> None:
        """Says that the messages of it that are still in a queue or a pipe will never be read."""
        self._pack.release_pickles()

    def __len__(self) -> int:
        return len(self._pack.starts)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        own = self._pack
        if isinstance(index, slice):
            return [pickle.loads(own.data[start:]) for start in own.starts[index]]
        try:
            start = own.starts[operator.index(index)]
        except IndexError:
            raise IndexError(f"index {index} is out of range for {len(self)} records") from None
        record: T = pickle.loads(own.data[start:])  # a pickle knows where it ends
        return record

    def __iter__(self) -> Iterator[T]:
        own = self._pack
        return (pickle.loads(own.data[start:]) for start in own.starts)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SharedList | list):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __repr__(self) -> str:
        if isinstance(self._pack, LostPack):
            return "<SharedList whose records are gone>"
        return f"<SharedList of {len(self):,} records in {self.nbytes:,} bytes>"


# Only a program that uses the class imports this module, so `torch.save` is as it was for others.
saving.save_as_plain_list(SharedList, lambda shared: not isinstance(shared._pack, LostPack))
