"""Shows the Python stacks of a loader and its workers."""

import itertools
import sys
from collections.abc import Iterable
from typing import NamedTuple

MOST_THREADS, MOST_FRAMES = 64, 200
_SHOWN_THREADS, _SHOWN_FRAMES = 8, 40
_OUR_HOOKS = ("host", "_training", "_adapters", "_startup", "_support", "_os")
_DEBUGGERS = ("/bdb.py", "/pydevd.py")
_NOT_THE_USERS = ("/torch/", "/paddle/", "<frozen ")


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def path(self) -> str:
        return self.file.replace("\\", "/")


class Stack(NamedTuple):
    thread: str  # empty for the main thread
    frames: tuple[Frame, ...]  # the innermost last


def _is_standard(frame: Frame) -> bool:
    """It goes by the path alone, since the job may run another Python than the watchdog."""
    parts = frame.path.removesuffix(".py").split("/")[-4:]
    return any(
        (folder.lower() == "lib" or folder.startswith("python3"))
        and module in sys.stdlib_module_names
        for folder, module in itertools.pairwise(parts)
    )


def _is_ours(frame: Frame) -> bool:
    return any(f"/tessalloc/{part}/" in frame.path for part in _OUR_HOOKS)


def _own_frames(stack: Stack) -> tuple[Frame, ...]:
    """Without those that a fork has from its parent."""
    starts = [
        index
        for index, frame in enumerate(stack.frames)
        if frame.function == "_bootstrap" and frame.path.endswith("/multiprocessing/process.py")
    ]
    return stack.frames[starts[-1] + 1 :] if starts else stack.frames


def is_in_a_debugger(stacks: Iterable[Stack]) -> bool:
    """Whether it has stopped at a breakpoint, as opposed to only running under a debugger."""
    return any(
        frame.path.endswith(_DEBUGGERS) and frame.function in ("trace_dispatch", "do_wait_suspend")
        for each in stacks
        for frame in each.frames
    )


def is_sending_to_a_child(stacks: Iterable[Stack]) -> bool:
    """Whether it writes the pickle from which a spawned process starts."""
    return any(
        "/multiprocessing/popen_spawn_" in frame.path
        for each in stacks
        for frame in [frame for frame in each.frames if not frame.path.endswith("/reduction.py")][
            -1:
        ]
    )


def worth_showing(stacks: Iterable[Stack]) -> tuple[Stack, ...]:
    """Without Tessalloc's hooks, and without threads that only the standard library keeps."""
    shown = []
    for stack in stacks:
        own = _own_frames(stack)
        frames = [each for each in own if not (_is_ours(each) or "<frozen importlib" in each.file)]
        if not stack.thread or not all(map(_is_standard, frames)):
            shown.append(Stack(stack.thread, tuple(frames[-_SHOWN_FRAMES:])))
    return tuple(shown[:_SHOWN_THREADS])


def places(stacks: Iterable[Stack]) -> set[tuple[Frame, ...]]:
    """Where each thread stands, in the code that is neither Python's nor the framework's."""
    return {
        tuple(
            frame
            for frame in stack.frames
            if not (_is_standard(frame) or any(mark in frame.path for mark in _NOT_THE_USERS))
        )
        for stack in stacks
    }


def lines_of(stacks: Iterable[Stack]) -> list[str]:
    """No source is quoted, since the file system may be what hangs."""
    lines = []
    for stack in stacks:
        indent = "    " if stack.thread else "  "
        lines += [f"  Thread {stack.thread}:"] if stack.thread else []
        lines += [
            f'{indent}File "{file}", line {line}, in {name}' for file, line, name in stack.frames
        ]
    return lines
