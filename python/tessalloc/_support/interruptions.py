"""Tells a failure of our own code from an exception that merely arrives in it.

A signal's handler runs between any two bytecodes of the main thread, and may raise anything.
"""

import sys
import traceback
from types import TracebackType

_OURS = {"tessalloc", *sys.stdlib_module_names}


def _is_ours(module: object) -> bool:
    return str(module).partition(".")[0] in _OURS


def is_own(error: BaseException) -> bool:
    """For code that calls no Python but ours and the standard library's."""
    frames = traceback.walk_tb(error.__traceback__)
    return _is_ours(type(error).__module__) and all(
        _is_ours(frame.f_globals.get("__name__")) for frame, _ in frames
    )


class OwnFailures:
    """Like `contextlib.suppress`, for the exceptions that `is_own`."""

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        return isinstance(error, self._kinds) and is_own(error)
