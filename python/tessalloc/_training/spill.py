"""Brings spilled tensors back to the device, if no other thread can be writing to them meanwhile.

Python threads are shut out by holding the GIL throughout. That stops only those that are not inside
an operator already, so each must be parked in one of the standard library's waits. The core asks
the kernel about all other threads.
"""

import ctypes
import functools
import sys
import threading
from types import FrameType

from tessalloc._native import core
from tessalloc._support.package import packaged

_WAITS = (
    *("/threading.py", "/queue.py", "/selectors.py", "/socket.py", "/concurrent/futures/thread.py"),
    *(f"/multiprocessing/{name}.py" for name in ("connection", "queues", "synchronize")),
)


def _is_parked(frame: FrameType) -> bool:
    # These are the top frames of a thread whose work is written in C.
    if frame.f_code.co_name in ("run", "wait_for", "_worker"):
        return False
    module, file = frame.f_globals.get("__name__", ""), frame.f_code.co_filename
    return module == "tessalloc._os.linux.sockets" or (
        module.partition(".")[0] in sys.stdlib_module_names and file.endswith(_WAITS)
    )


@functools.cache
def _library_holding_the_gil() -> ctypes.PyDLL:
    return ctypes.PyDLL(str(packaged("lib/libtessalloc.so")))


def bring_back(allocator: ctypes.c_void_p) -> None:
    move = _library_holding_the_gil().tessalloc_return_spilled_if_safe
    frames = sys._current_frames()
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    parked = [
        thread.native_id
        for thread in threading.enumerate()
        if has_gil and thread.native_id and thread.ident in frames
        if _is_parked(frames[thread.ident])
    ]
    ids, count = (ctypes.c_uint64 * len(parked))(*parked), ctypes.c_size_t(len(parked))
    # A thread may have woken since. The second look and the call are chained in C, where the
    # interpreter cannot switch threads between them.
    unchanged = map(frames.__eq__, iter(sys._current_frames, None))
    try:
        core.check(next(map(move, [allocator], unchanged, [ids], [count])))
    finally:
        frames.clear()  # it holds this frame, and so every caller's tensors, in a cycle
