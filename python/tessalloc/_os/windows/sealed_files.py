"""Sections that the page file backs, that cannot be changed, and that go with their last user.

A descriptor is a handle that can only read. A section begins with its contents' size and its name.
"""

import _winapi
import contextlib
import ctypes
import errno
import os
import struct
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from ctypes import c_size_t, c_void_p
from ctypes.wintypes import BOOL, DWORD
from typing import Any, NamedTuple

from tessalloc._os.windows import kernel32, processes, security

assert sys.platform == "win32"

IS_REFUSED_AT_THE_LIMIT = True
REACH = "in this Windows session"

_HEADER = struct.Struct("Q56s")
_PIECE = 8 << 20
_NAMESPACE = "Local\\"  # the session's. A section in Global\ takes a privilege
_MEM_RELEASE = 0x8000
_READ_ONLY = _winapi.FILE_MAP_READ | security.READ_CONTROL
# ERROR_FILE_NOT_FOUND, ERROR_ACCESS_DENIED, and ERROR_INVALID_HANDLE for what is not a section.
_GONE_OR_HIDDEN = (2, 5, 6)
_REFUSAL = (
    "Windows refused to commit more memory, at the commit limit or a job object's limit. Enlarge "
    "the page file or that limit, or use fewer workers"
)

# `_winapi` has this one only from Python 3.10.9.
_unmap = kernel32.function("UnmapViewOfFile", BOOL, c_void_p)
_allocate = kernel32.function("VirtualAlloc", c_void_p, c_void_p, c_size_t, DWORD, DWORD)
_free = kernel32.function("VirtualFree", BOOL, c_void_p, c_size_t, DWORD)


@contextlib.contextmanager
def _naming_the_limit() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not processes.is_refusal_of_memory(error):
            raise
        raise OSError(errno.ENOMEM, f"{_REFUSAL} (error {error.winerror})") from None


class _Draft:
    """The contents, until their size is known: a section cannot grow.

    They move into the section piece by piece, so that they are never committed twice.
    """

    def __init__(self) -> None:
        self.size = 0
        self._pieces: deque[int] = deque()

    def append(self, data: memoryview) -> int:
        if self.size == len(self._pieces) * _PIECE:
            kind = _winapi.MEM_RESERVE | _winapi.MEM_COMMIT
            with _naming_the_limit():
                self._pieces.append(_allocate(None, _PIECE, kind, _winapi.PAGE_READWRITE))
        used = self.size % _PIECE
        taken = min(len(data), _PIECE - used)
        last = memoryview((ctypes.c_char * _PIECE).from_address(self._pieces[-1])).cast("B")
        last[used : used + taken] = data[:taken]
        self.size += taken
        return taken

    def move_to(self, address: int) -> None:
        for start in range(0, self.size, _PIECE):
            _commit(address + start, self._pieces[0], min(_PIECE, self.size - start))
            _free(self._pieces.popleft(), 0, _MEM_RELEASE)

    def close(self) -> None:
        while self._pieces:
            _free(self._pieces.pop(), 0, _MEM_RELEASE)


def _commit(address: int, source: int | bytes, size: int) -> None:
    _allocate(address, size, _winapi.MEM_COMMIT, _winapi.PAGE_READWRITE)
    ctypes.memmove(address, source, size)


def _publish(name: str, draft: _Draft) -> int:
    """The handle that creates a section may write whatever its descriptor says. No other may."""
    attributes = security.only_this_user(_READ_ONLY)
    size = divmod(_HEADER.size + draft.size, 1 << 32)
    with contextlib.ExitStack() as writable:
        kind, page_file = _winapi.PAGE_READWRITE | _winapi.SEC_RESERVE, _winapi.INVALID_HANDLE_VALUE
        section = _winapi.CreateFileMapping(page_file, attributes, kind, *size, _NAMESPACE + name)
        is_taken = _winapi.GetLastError() == _winapi.ERROR_ALREADY_EXISTS
        writable.callback(close, section)
        if is_taken:
            raise ctypes.WinError(_winapi.ERROR_ALREADY_EXISTS)
        address = _winapi.MapViewOfFile(section, _winapi.FILE_MAP_WRITE, 0, 0, 0)
        writable.callback(_unmap, address)
        _commit(address, _HEADER.pack(draft.size, name.encode()), _HEADER.size)
        draft.move_to(address + _HEADER.size)
        process = _winapi.GetCurrentProcess()
        return _winapi.DuplicateHandle(process, section, process, _READ_ONLY, False, 0)


def create(name: str, fill: Callable[[Callable[[memoryview], int]], None]) -> int:
    """Returns a handle of a section that only this user can read, once `fill` has written it.

    `fill` gets a function that appends, and returns how much it took.
    """
    with contextlib.closing(_Draft()) as draft:
        try:
            fill(draft.append)
        except MemoryError as error:
            if error.args:
                raise
            draft.close()  # Python's own memory was refused first, and the message needs some
            size = f"{draft.size >> 20} MiB"
            raise MemoryError(f"no room for a SharedList after {size}: {_REFUSAL}") from error
        try:
            with _naming_the_limit():
                return _publish(name, draft)
        except OSError as error:
            if error.errno != errno.ENOMEM:
                raise
            size = f"{draft.size >> 20} MiB"
            raise MemoryError(f"no room for a SharedList of {size}: {error.strerror}") from None


def _header(descriptor: int) -> tuple[int, str]:
    address = _winapi.MapViewOfFile(descriptor, _winapi.FILE_MAP_READ, 0, 0, _HEADER.size)
    try:
        size, name = _HEADER.unpack(ctypes.string_at(address, _HEADER.size))
    finally:
        _unmap(address)
    return size, name.rstrip(b"\0").decode()


def view(descriptor: int) -> memoryview:
    """Maps the section until the last slice of the result has gone."""
    size = _header(descriptor)[0]
    address = _winapi.MapViewOfFile(descriptor, _winapi.FILE_MAP_READ, 0, 0, _HEADER.size + size)
    contents = (ctypes.c_char * size).from_address(address + _HEADER.size)
    weakref.finalize(contents, _unmap, address).atexit = False
    return memoryview(contents).cast("B").toreadonly()


def close(descriptor: int) -> None:
    _winapi.CloseHandle(descriptor)


def name_of(descriptor: int) -> str:
    return _header(descriptor)[1]


class _Inherited(NamedTuple):
    name: str
    pid: int
    handle: int

    def detach(self) -> int:
        if self.pid == os.getpid():
            return self.handle
        # `set_executable` named a wrapper of Python, and that has the handle.
        return _winapi.OpenFileMapping(_READ_ONLY, False, _NAMESPACE + self.name)


def for_new_process(descriptor: int) -> object:
    """What multiprocessing pickles for the process that it is starting, which calls `detach`."""
    from multiprocessing import context

    # Its DupHandle would wait in this process, and leak if the other died while starting.
    starting: Any = context.get_spawning_popen()
    return _Inherited(name_of(descriptor), starting.pid, starting.duplicate_for_child(descriptor))


def find(name: str, _pid: int, _number: int) -> int | None:
    """A section has its name while any process has a handle of it."""
    try:
        section = _winapi.OpenFileMapping(_READ_ONLY, False, _NAMESPACE + name)
    except OSError as error:
        if error.winerror in _GONE_OR_HIDDEN:
            return None
        raise
    if security.is_owned_by_this_user(section):
        return section
    close(section)
    return None
