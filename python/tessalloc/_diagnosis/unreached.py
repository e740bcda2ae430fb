"""Finds the objects of some kinds that no variable leads to.

Python's list of all objects has those that other threads are still building, and a reference to
such a tuple makes its thread fail. So the list is made, sifted and dropped within one call into C.
"""

import gc
import sys
from collections.abc import Iterable, Iterator
from itertools import chain, compress, filterfalse
from typing import Any

_SECONDS_PER_BLOCK = 6e-8  # of Python's allocator


def is_within(seconds: float, objects: int, depth: int) -> bool:
    """An object takes an eighth as much memory here as in a walk."""
    blocks = sys.getallocatedblocks()
    return blocks * _SECONDS_PER_BLOCK * (1 + 3 * depth) < seconds and blocks < 8 * objects


def _with_subclasses(kinds: Iterable[type]) -> set[int]:
    found: set[int] = set()
    waiting = list(kinds)
    while waiting:
        if id(kind := waiting.pop()) not in found:
            found.add(id(kind))
            waiting += type.__subclasses__(kind)
    return found


def _sieve(kinds: set[int], depth: int) -> Iterator[Any]:
    """Nothing happens until it is read."""
    lists: Iterable[list[Any]] = map(gc.get_objects, [None])
    for _ in range(depth):
        members = chain.from_iterable(map(gc.get_referents, chain.from_iterable(lists)))
        lists = map(list, [filterfalse(gc.is_tracked, members)])
    held: list[list[Any]] = []
    is_wanted = map(kinds.__contains__, map(id, map(type, chain.from_iterable(held))))
    fill, drop = map(held.append, lists), map(list.clear, held)
    return chain(
        filter(None, fill), compress(chain.from_iterable(held), is_wanted), filter(None, drop)
    )


def instances(kinds: Iterable[type], depth: int) -> list[Any]:
    """Objects that the collector does not track are followed for `depth` references."""
    wanted = _with_subclasses(kinds)
    return [each for level in range(depth + 1) for each in list(_sieve(wanted, level))]
