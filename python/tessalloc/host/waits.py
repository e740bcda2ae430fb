"""Knows whether a thread of this process is waiting for a data loader, and since when."""

import functools
import time
from collections.abc import Callable
from typing import Any

from tessalloc._os import processes
from tessalloc.host import bulletin, reporter

_waits: dict[object, tuple[float, Any, bool]] = {}  # the oldest first
_posted: object = None


def _post(again: bool = False) -> None:
    """Of the oldest wait. One batch after another changes only its time."""
    global _posted
    since, owner, starts_workers = next(iter(_waits.copy().values()), (0, None, False))
    if since and (again or _posted != (id(owner), starts_workers)):
        _posted = id(owner), starts_workers
        news = {"has_loader": True} if starts_workers else {}
        reporter.post(waits=[_described(owner, starts_workers)], **news)
    bulletin.board.waiting_since = since


def _described(owner: object, starts_workers: bool) -> dict[str, Any]:
    state = getattr(owner, "__dict__", {})  # which runs none of a subclass's code
    wanted, workers = state.get("_num_workers"), state.get("_workers")
    started = [getattr(each, "_popen", None) for each in workers] if type(workers) is list else []
    return {
        "starts_workers": starts_workers,
        "workers": [getattr(each, "pid", 0) for each in started],
        "wanted": wanted if isinstance(wanted, int) else 0,
    }


def _before(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def post_and_call(*arguments: Any, **options: Any) -> Any:
        _post(again=True)
        return method(*arguments, **options)

    return post_and_call


@functools.cache
def _follow_starts() -> None:
    """A loader has one more worker each time that it starts the next."""
    from multiprocessing.process import BaseProcess

    BaseProcess.start = _before(BaseProcess.start)  # type: ignore[method-assign]


def noted(method: Callable[..., Any], starts_workers: bool = False) -> Callable[..., Any]:
    """Wraps a method of a loader or of its iterator, so that each call counts as a wait."""

    @functools.wraps(method)
    def wait_for_loader(owner: object, *arguments: Any, **options: Any) -> Any:
        if starts_workers and reporter.is_watched():
            _follow_starts()
        key = object()
        try:
            _waits[key] = time.monotonic(), owner, starts_workers
            _post(again=len(_waits) > 1 or starts_workers)
            return method(owner, *arguments, **options)
        finally:
            _waits.pop(key, None)
            _post()

    return wait_for_loader


def _forget() -> None:
    """A forked worker begins inside its parent's wait, and never returns from it."""
    global _posted
    _waits.clear()
    _posted = None


processes.call_in_forked_child(_forget)
