"""Hooks Paddle's optimizers and data loaders, so that scripts need no edit."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import paddle
from tessalloc import _spill, progress
from tessalloc._passes import Pass, Passes, Source
from tessalloc.host import workers

_passes = Passes()
# Kept beside the objects, which are pickled and copied.
_sources: dict[int, Source] = {}  # by id, since a loader need not be hashable
_current: "weakref.WeakKeyDictionary[Any, Pass]" = weakref.WeakKeyDictionary()
_thread = threading.local()


def _counting(update: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(update)
    def update_and_note(optimizer: object, *arguments: Any, **options: Any) -> Any:
        # One may call its base's or an inner one's. In a static graph it only adds operators.
        if getattr(_thread, "is_updating", False) or not paddle.in_dynamic_mode():
            return update(optimizer, *arguments, **options)
        _thread.is_updating = True
        try:
            result = update(optimizer, *arguments, **options)
        finally:
            _thread.is_updating = False
        _passes.note_optimizer_step(optimizer)
        return result

    return update_and_note


def _watch_optimizers(kind: Any) -> None:
    for name in vars(kind).keys() & {"step", "minimize"}:
        setattr(kind, name, _counting(getattr(kind, name)))
    for subclass in kind.__subclasses__():
        _watch_optimizers(subclass)


def _watch_later_optimizers(base: Any) -> None:
    def watch(kind: Any, /, **options: Any) -> None:
        super(base, kind).__init_subclass__(**options)
        _watch_optimizers(kind)

    base.__init_subclass__ = classmethod(watch)


def _length(loader: Any) -> int:
    """Asked only of Paddle's own samplers: a user's may shuffle to find it."""
    batches = loader.batch_sampler
    samplers = (batches, getattr(batches, "sampler", batches))
    if not all(type(each).__module__.startswith("paddle.") for each in samplers):
        return 0
    try:
        return len(loader)
    except (TypeError, ValueError, NotImplementedError):
        return 0


@functools.cache
def _watch_batches(kind: Any) -> None:
    fetch = kind.__next__

    @functools.wraps(fetch)
    def fetch_and_note(iterator: Any) -> Any:
        try:
            batch = fetch(iterator)
        except StopIteration:
            workers.purge_idle(iterator, "_indices_queues")
            raise
        progress.detected_batch()
        if current := _current.get(iterator):
            _passes.note_batch(current, paddle.is_grad_enabled())
        return batch

    kind.__next__ = fetch_and_note


def _watch_passes() -> None:
    start = paddle.io.DataLoader.__iter__

    @functools.wraps(start)
    def start_and_note(loader: Any) -> Any:
        iterator = start(loader)
        _watch_batches(iterator.__class__)
        if id(loader) not in _sources:
            _sources[id(loader)] = Source()
            weakref.finalize(loader, _sources.pop, id(loader))
        if loader.use_buffer_reader and not loader.pin_memory:  # it copies ahead to the device
            _spill.native_writers.add(iterator)
        _current[iterator] = _passes.begin(_sources[id(loader)], _length(loader))
        return iterator

    paddle.io.DataLoader.__iter__ = start_and_note


def begin() -> None:
    _watch_optimizers(paddle.optimizer.Optimizer)
    _watch_later_optimizers(paddle.optimizer.Optimizer)
    _watch_passes()
