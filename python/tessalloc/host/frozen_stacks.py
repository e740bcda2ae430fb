"""Reads the Python stacks of an idle process from its memory.

A signal could interrupt one of its calls, and Windows has none. Should a frame change meanwhile,
only the reading fails.

py-spy needs the right to trace, which by default Ubuntu gives only to a process's ancestors. The
job could grant it with PR_SET_PTRACER, but that revokes the grant by which MPI's ranks read each
other. This reads through a descriptor that the process has lent, and so needs no right.
"""

import ctypes
import json
import os
import struct
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from tessalloc._native import frame_offsets
from tessalloc._support.package import packaged
from tessalloc.host.stacks import MOST_FRAMES, MOST_THREADS, Frame, Stack

_NEWER_THREAD, _OLDER_THREAD = 0, 8
_TYPE, _LENGTH, _TEXT_FLAGS = 8, 16, 32
_TAG_BITS = 3  # from 3.14, in a frame's reference to its code
_LONGEST = 1 << 20
_PATIENCE_SECONDS = 10


def landmarks() -> dict[str, Any]:
    """What another process needs to read this one's stacks."""
    word = ctypes.c_void_p
    thread = ctypes.PYFUNCTYPE(word)(("PyThreadState_Get", ctypes.pythonapi))()
    older = ctypes.PYFUNCTYPE(word, word)(("PyThreadState_Next", ctypes.pythonapi))
    while found := older(thread):  # the main thread is the oldest, and outlives the others
        thread = found
    code_type, python = id(types.CodeType), sys.executable
    return {"build": _build(), "thread": thread, "code_type": code_type, "python": python}


def _build() -> list[int]:
    """Two Pythons that agree in this lay their objects out alike."""
    return [*sys.version_info[:2], types.CodeType.__basicsize__, object.__basicsize__]


class _Reader:
    def __init__(self, read: Callable[[int, int], bytes], code_type: int) -> None:
        self._read, self._code_type = read, code_type
        self._layout = frame_offsets.BY_VERSION[sys.version_info[:2]]
        # The offsets in a code object are found by looking at one of ours.
        sample = self._sample = landmarks.__code__.replace(co_name="?", co_firstlineno=0x1234567)
        raw = ctypes.string_at(id(sample), types.CodeType.__basicsize__)
        self._first_line = raw.index(struct.pack("i", sample.co_firstlineno))
        self._file, self._name, self._line_table = (
            raw.index(struct.pack("P", id(getattr(sample, field))))
            for field in ("co_filename", "co_name", "co_linetable")
        )

    def _number(self, address: int, kind: str = "P") -> int:
        return int(struct.unpack(kind, self._read(address, struct.calcsize(kind)))[0])

    def _items(self, address: int, header: int, width: int = 1) -> bytes:
        if (length := self._number(address + _LENGTH)) > _LONGEST:
            raise ValueError("this is no text")
        return self._read(address + header, length * width)

    def _text(self, address: int) -> str:
        flags = self._number(address + _TEXT_FLAGS, "B")
        width, is_ascii = flags >> 2 & 7, flags & 64
        # That of a new text of two letters, which ends in a zero.
        header = sys.getsizeof(chr(0x41) * 2) - 3 if is_ascii else sys.getsizeof(chr(0xC4) * 2) - 3
        encoding = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}[width]
        return self._items(address, header, width).decode(encoding, "replace")

    def _line(self, frame: int, code: int) -> int:
        at = frame + self._layout.instruction_in_frame
        if sys.version_info < (3, 11):
            offset = 2 * self._number(at, "i")
        else:
            offset = self._number(at) - (code + types.CodeType.__basicsize__)
        twin = self._sample.replace(
            co_firstlineno=self._number(code + self._first_line, "i"),
            co_linetable=self._items(self._number(code + self._line_table), sys.getsizeof(b"") - 1),
        )
        lines = (line for start, end, line in twin.co_lines() if start <= offset < end)
        return next(lines, None) or twin.co_firstlineno

    def _chain(self, first: int, link: int, most: int) -> Iterator[int]:
        while first and most:
            yield first
            first, most = self._number(first + link), most - 1

    def _frames(self, thread: int) -> Iterator[Frame]:
        top = self._number(thread + self._layout.frame_in_state)
        if self._layout.frame_in_cframe >= 0:
            top = self._number(top + self._layout.frame_in_cframe)
        for frame in self._chain(top, self._layout.previous_in_frame, MOST_FRAMES):
            code = self._number(frame + self._layout.code_in_frame) & ~_TAG_BITS
            if code and self._number(code + _TYPE) == self._code_type:  # else it is a call from C
                file, name = (
                    self._text(self._number(code + at)) for at in (self._file, self._name)
                )
                if file != "<shim>":  # which is how 3.12 marks such a call
                    yield Frame(file, self._line(frame, code), name)

    def stacks(self, thread: int) -> list[Stack]:
        *_, oldest = self._chain(thread, _OLDER_THREAD, _LONGEST)
        return [
            Stack(str(number or ""), tuple(self._frames(each))[::-1])
            for number, each in enumerate(self._chain(oldest, _NEWER_THREAD, MOST_THREADS))
        ]


def read(memory: Callable[[int, int], bytes], marks: dict[str, Any]) -> list[Stack]:
    """`marks` are that process's `landmarks`. The list is empty if its stacks cannot be read."""
    try:
        if marks["build"] == _build():
            return _Reader(memory, marks["code_type"]).stacks(marks["thread"])
    except (OSError, ValueError, KeyError, OverflowError, struct.error):
        pass
    return []


def of(window: Any, marks: dict[str, Any]) -> list[Stack]:
    """As `read`, through an `other_processes.Window`. Only a Python of the same build can decode
    a stack, so one of the job's may have to."""
    import subprocess

    if marks["build"] == _build():
        return read(window.read, marks)
    home = {"PYTHONPATH": str(packaged("host").parents[1]), "TESSALLOC_WATCHDOG": ""}
    variables = {name: text for name, text in (os.environ | home).items() if text}
    command = [marks["python"], "-m", __name__, json.dumps([window.pid, window.descriptors, marks])]
    try:
        found = subprocess.check_output(
            command,
            env=variables,
            pass_fds=window.descriptors,
            stderr=subprocess.DEVNULL,
            timeout=_PATIENCE_SECONDS,
        )
    except (OSError, subprocess.SubprocessError):
        return []
    stacks = json.loads(found.splitlines()[-1])
    return [Stack(thread, tuple(Frame(*each) for each in frames)) for thread, frames in stacks]


if __name__ == "__main__":
    from tessalloc._os import other_processes

    _pid, _descriptors, _marks = json.loads(sys.argv[1])
    print(json.dumps(read(other_processes.Window(_pid, _descriptors).read, _marks)))
