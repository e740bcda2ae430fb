"""Brings spilled tensors back to the device, if no other thread can be writing to them meanwhile.

Python threads are shut out by holding the GIL throughout. That stops only those that are not inside
an operator already, so each must be parked in one of the standard library's waits.
"""

import ctypes
import functools
import sys
import threading
import weakref
from pathlib import Path
from types import FrameType

from tessalloc import _core

_WAITS = (
    *("/threading.py", "/queue.py", "/selectors.py", "/socket.py", "/concurrent/futures/thread.py"),
    *(f"/multiprocessing/{name}.py" for name in ("connection", "queues", "synchronize")),
    "/torch/utils/data/_utils/pin_memory.py",  # which touches host memory only
    "/torch/_inductor/compile_worker/subproc_pool.py",
    "/dataloader/dataloader_iter.py",  # Paddle's, which itself touches host memory only
    "/tessalloc/host/reporter.py",
)
# Native threads that submit nothing by themselves. Unnamed ones are taken for OpenMP's and BLAS's.
_QUIET_THREADS = (
    "cuda",
    "pt_autograd",
    "pt_nccl",
    "pt_data_pin",
    "pt_tcpstore",
    "NCCL",
    "jemalloc",
)
# While one of these lives, an unnamed native thread of its own may be writing to the device.
native_writers: "weakref.WeakSet[object]" = weakref.WeakSet()


def _is_parked(frame: FrameType) -> bool:
    # `run` is the top frame of a thread whose target is written in C.
    return frame.f_code.co_filename.endswith(_WAITS) and frame.f_code.co_name != "run"


def _native_threads_are_quiet() -> bool:
    ours = {str(thread.native_id) for thread in threading.enumerate()}
    try:
        unnamed = Path("/proc/self/comm").read_text()
        tasks = [task for task in Path("/proc/self/task").iterdir() if task.name not in ours]
        names = {(task / "comm").read_text() for task in tasks} - {unnamed}
    except OSError:  # one ended just now
        return False
    return all(name.startswith((*_QUIET_THREADS, "python", "pt_main")) for name in names)


@functools.cache
def _library_holding_the_gil() -> ctypes.PyDLL:
    return ctypes.PyDLL(str(_core.packaged("lib/libtessalloc.so")))


def bring_back(core: ctypes.c_void_p) -> None:
    quiet = not native_writers and _native_threads_are_quiet()
    frames = sys._current_frames()
    others = [frame for thread, frame in frames.items() if thread != threading.get_ident()]
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    exclusive = quiet and (has_gil or not others) and all(map(_is_parked, others))
    # A thread may have woken since. The second look and the call are chained in C, where the
    # interpreter cannot switch threads between them.
    unchanged = map(frames.__eq__, iter(sys._current_frames, None)) if exclusive else [False]
    try:
        _core.check(
            next(map(_library_holding_the_gil().tessalloc_return_spilled, [core], unchanged))
        )
    finally:
        frames.clear()  # it holds this frame, and so every caller's tensors, in a cycle
