"""Threads of Tessalloc's own, which the program must not notice, and Python's collector."""

import _thread
import gc
from collections.abc import Callable

from tessalloc._os import processes

_is_paused = False


def start_unseen(work: Callable[..., object], *arguments: object) -> None:
    """`threading` does not list the thread, so nobody joins it, and it takes no signal."""
    with processes.signals_blocked():  # which a new thread inherits
        _thread.start_new_thread(work, arguments)


def pause_collector() -> bool:
    """Python collects on whichever thread makes a container, and runs the program's finalisers
    there. This is no context manager, since entering one makes some."""
    global _is_paused
    if not gc.isenabled():
        return False
    _is_paused = True
    gc.disable()
    return True


def resume_collector(is_paused: bool) -> None:
    """Takes what `pause_collector` returned."""
    global _is_paused
    if is_paused:
        gc.enable()
        _is_paused = False


processes.call_in_forked_child(lambda: resume_collector(_is_paused))
