"""Finds the objects of some kinds that no variable leads to.

Python's list of all objects has those that other threads are still building, and a reference to
such a tuple makes its thread fail. So the list is made, sifted and dropped within one call into C.
"""

import gc
import sys
from collections.abc import Iterable, Iterator
from itertools import chain, compress, filterfalse, tee
from typing import Any

_SECONDS_PER_BLOCK = 6e-8  # of Python's allocator


def seconds_needed(depth: int) -> float:
    return sys.getallocatedblocks() * _SECONDS_PER_BLOCK * (1 + 3 * depth)


def _with_subclasses(kinds: Iterable[type]) -> set[int]:
    found: set[int] = set()
    waiting = list(kinds)
    while waiting:
        if id(kind := waiting.pop()) not in found:
            found.add(id(kind))
            waiting += type.__subclasses__(kind)
    return found


def _sieve(kinds: set[int], depth: int) -> Iterator[Any]:
    objects: Iterable[object] = chain.from_iterable(map(gc.get_objects, [None]))
    for _ in range(depth):
        objects = filterfalse(gc.is_tracked, chain.from_iterable(map(gc.get_referents, objects)))
    objects, copy = tee(objects)
    return compress(objects, map(kinds.__contains__, map(id, map(type, copy))))


def instances(kinds: Iterable[type], depth: int) -> list[Any]:
    """Objects that the collector does not track are followed for `depth` references."""
    wanted = _with_subclasses(kinds)
    return [each for level in range(depth + 1) for each in list(_sieve(wanted, level))]
