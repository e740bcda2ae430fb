"""Has a loader's persistent workers give their free pages back when its pass is over."""

import queue
from typing import Any, NoReturn

from tessalloc.host import malloc


def _purge() -> NoReturn:
    malloc.purge()
    raise queue.Empty


class _Purge:
    """A worker's loop knows no such message. But it unpickles what it takes from its queue, and
    goes back to waiting if that raises Empty."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _purge, ()


def purge_idle(iterator: Any, queues: str = "_index_queues") -> None:
    if malloc.is_served() and not getattr(iterator, "_shutdown", True):
        for indices in getattr(iterator, queues):
            indices.put(_Purge())
