"""Decides whose list a call of `SharedList.once` gets.

A process first agrees with its own threads and loader workers, under a name made of its process
id. The one of them that wins then agrees with the job's other ranks, under a name made of theirs.
Both names include the key and the build's recipe.
"""

import collections
import contextlib
import hashlib
import os
import secrets
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tessalloc._os import processes
from tessalloc._support.errors import TessallocError
from tessalloc.shared import election, job, process, recipes
from tessalloc.shared.pack import Pack
from tessalloc.shared.recipes import Recipe

_FAMILY = "family"  # the request of a thread or a loader's worker
_ANYONE = "anyone"


@dataclass
class _Held:
    pack: Pack
    names: election.Names
    task: "weakref.ref[process.Task] | None"
    recipes: tuple[Recipe, Recipe]  # before the build and after it, which may change what it reads

    def is_made_by(self, recipe: Recipe) -> bool:
        if process.loader():  # whose dataset may change from one record to the next
            return any(recipe.named == each.named for each in self.recipes)
        return any(map(recipe.is_same_as, self.recipes))


_held: dict[tuple[str, str], _Held] = {}  # by the job's name and the key
_building: set[tuple[int, str]] = set()  # the thread and the key
# How often a key's list was replaced for a difference that only this process can see.
_rounds: collections.Counter[tuple[str, str]] = collections.Counter()

processes.call_in_forked_child(_held.clear)
processes.call_in_forked_child(_building.clear)
processes.call_in_forked_child(_rounds.clear)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr((processes.user_id(), parts)).encode()).hexdigest()[:32]


class _Wanted(NamedTuple):
    key: str
    recipe: str
    round: int

    def in_family(self, pid: int, *more: object) -> str:
        return _digest(processes.identity(pid), self.key, self.recipe, *more)


def _rank(owner: int) -> job.Rank | None:
    if owner == os.getpid() and process.has_own_process_group():
        return job.rank_in_process_group()
    return job.rank_by_environment(owner)


def _is_still_ours(held: _Held, task: process.Task | None, recipe: Recipe) -> bool:
    """A pool's process runs one fold after another, and so may a loop."""
    is_same_task = held.task is None or (task is not None and held.task() is task)
    return is_same_task and held.is_made_by(recipe)


def _release(slot: tuple[str, str], names: election.Names) -> None:
    if (held := _held.get(slot)) and held.names is names:
        _held.pop(slot, None)
    names.release()


def _from_parent(wanted: _Wanted, pid: int, request: str) -> Pack | None:
    with contextlib.suppress(election.RefusedError, FileNotFoundError):  # or it has ended
        return election.receive(wanted.key, wanted.in_family(pid), request)
    return None


def _from_ranks(
    wanted: _Wanted, rank: job.Rank, claimant: str, names: election.Names, build: Callable[[], Pack]
) -> Pack:
    """Each number has one claimant. A second one, at once or later, is of another job."""
    if not names.take(_digest(rank, wanted)):
        return build()
    claims: dict[str, str] = {}

    def admits(request: str) -> bool:
        return claims.setdefault(request.partition(" ")[0], request) == request

    name, request = _digest(rank.group, wanted), f"{rank.number} {claimant}"
    return election.build_or_receive(wanted.key, name, request, names, admits, build)


def _from_first_rank(wanted: _Wanted) -> Pack | None:
    """Lightning starts the other ranks from the first, maybe long after that has built the list."""
    announced = job.announced()
    if announced is None or announced.number == 0 or (first := job.starter()) is None:
        return None
    return _from_parent(wanted, first, _digest(announced._replace(number=0), wanted))


def _obtain_unnamed(
    wanted: _Wanted, task: process.Task | None, names: election.Names, build: Callable[[], Pack]
) -> Pack:
    loader = process.loader()
    owner = loader.owner if loader else os.getpid()
    name = wanted.in_family(owner)
    if loader and loader.owner_runs_tasks:
        # The workers of an earlier task may be alive, so only the owner speaks for the task.
        if received := _from_parent(wanted, owner, _FAMILY):
            return received
        name = wanted.in_family(owner, loader.number)
    began_in = weakref.ref(task) if task else None

    def admits(request: str) -> bool:
        if began_in and began_in() is not process.task():
            return False
        return request == _FAMILY or (not loader and request == _digest(job.announced(), wanted))

    def from_job() -> Pack:
        if rank is None:
            return build()
        if not task and not loader and (received := _from_first_rank(wanted)):
            return received
        claimant = secrets.token_hex(16) if task else name
        return _from_ranks(wanted, rank, claimant, names, build)

    rank = _rank(owner)
    return election.build_or_receive(wanted.key, name, _FAMILY, names, admits, from_job)


def obtain(key: str, build: Callable[[], Pack], source: object) -> Pack:
    """`build` packs what the user's function `source` returns."""
    if not isinstance(key, str):
        raise TypeError(f"a SharedList's key is a string, not {type(key).__name__}")
    if (caller := (threading.get_ident(), key)) in _building:
        raise TessallocError(f"SharedList {key!r} is asked for by its own build function")
    slot = (job.name(), key)
    held = _held.get(slot)
    recipe = recipes.of(source, held.pack.name if held else "")
    task = None if job.name() or process.loader() else process.task()
    if held:
        if _is_still_ours(held, task, recipe):
            return held.pack
        _release(slot, held.names)
        _rounds[slot] += held.recipes[0].named == recipe.named

    names, wanted = election.Names(), _Wanted(key, recipe.named, _rounds[slot])
    _building.add(caller)
    try:
        if job.name():
            name = _digest(job.name(), wanted)
            pack = election.build_or_receive(key, name, _ANYONE, names, bool, build)
        else:
            pack = _obtain_unnamed(wanted, task, names, build)
    except BaseException:
        names.release()
        raise
    finally:
        _building.discard(caller)
    if task:
        weakref.finalize(task, _release, slot, names).atexit = False
    if names or slot not in _held:  # of two threads, the one that holds the names is remembered
        both = recipe, recipes.of(source, pack.name)
        _held[slot] = _Held(pack, names, weakref.ref(task) if task else None, both)
    return pack
