"""Finds the objects of some kinds that no variable leads to.

Python's list of all objects has those that other threads are still building, and a reference to
such a tuple makes its thread fail. So the list is made, sifted and dropped within one call into C.
"""

import gc
import inspect
import sys
from collections.abc import Iterable, Iterator
from itertools import chain, compress, filterfalse, starmap
from typing import Any

_SECONDS_PER_BLOCK = 6e-8  # of Python's allocator


def is_within(seconds: float, objects: int, depth: int) -> bool:
    """An object takes an eighth as much memory here as in a walk."""
    work = sys.getallocatedblocks() * (1 + 2 * depth)
    return work * _SECONDS_PER_BLOCK < seconds and work < 8 * objects


def _with_subclasses(kinds: Iterable[type]) -> set[int]:
    found: set[int] = set()
    waiting = list(kinds)
    while waiting:
        if id(kind := waiting.pop()) not in found:
            found.add(id(kind))
            waiting += type.__subclasses__(kind)
    return found


def _all_objects() -> Iterator[list[Any]]:
    """Nothing happens until it is read."""
    return map(inspect.unwrap(gc.get_objects), [None])


def _tracked(kinds: set[int]) -> Iterator[Any]:
    held: list[list[Any]] = []
    is_wanted = map(kinds.__contains__, map(id, map(type, chain.from_iterable(held))))
    fill, drop = map(held.append, _all_objects()), map(list.clear, held)
    return chain(
        filter(None, fill), compress(chain.from_iterable(held), is_wanted), filter(None, drop)
    )


def instances(kinds: Iterable[type], depth: int) -> list[Any]:
    """Objects that the collector does not track are followed for `depth` references."""
    wanted = _with_subclasses(kinds)
    found, owners = list(_tracked(wanted)), _all_objects()
    for _ in range(depth):
        members = chain.from_iterable(starmap(gc.get_referents, owners))
        untracked = list(filterfalse(gc.is_tracked, members))
        found += [each for each in untracked if id(type(each)) in wanted]
        containers = {
            id(each): each for each in untracked if type(each) is dict or type(each) is tuple
        }
        owners = iter([list(containers.values())])
    return found
