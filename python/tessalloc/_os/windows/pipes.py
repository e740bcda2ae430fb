"""The two ends of a named pipe, with the methods of a socket that carries whole messages."""

import _winapi
import contextlib
import ctypes
import errno
import struct
import sys
import threading
import time
from ctypes.wintypes import BOOL, DWORD, HANDLE
from multiprocessing import connection, reduction
from typing import Any, TypeVar

from tessalloc._os.windows import kernel32, security

assert sys.platform == "win32"

# A pipe has no queue of callers, so this many instances stand ready. They need no thread of ours,
# which would wait for the GIL.
BACKLOG = 32
_BUFFER = 1 << 16
_PIPE_REJECT_REMOTE_CLIENTS = 8
_FILE_ALL_ACCESS = 0x1F01FF
_SECURITY_SQOS_PRESENT = 0x100000  # with no level, the server cannot act as the caller
_MOST_WAITED_FOR = 60  # WaitForMultipleObjects takes 64 handles, and Python adds its own
_TURN_SECONDS = 0.02
_HANDED_OVER = struct.Struct("Q")  # begins each message: a handle in the receiver's process, or 0

_client_of = kernel32.function("GetNamedPipeClientProcessId", BOOL, HANDLE, ctypes.POINTER(DWORD))
_server_of = kernel32.function("GetNamedPipeServerProcessId", BOOL, HANDLE, ctypes.POINTER(DWORD))
_disconnect = kernel32.function("DisconnectNamedPipe", BOOL, HANDLE)

_Self = TypeVar("_Self", bound="Socket")


class Socket:
    """A `Listener` or a `Connection`. What suits only the other is an OSError, as for a socket."""

    _timeout: float | None = None

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def settimeout(self, seconds: float | None) -> None:
        self._timeout = seconds

    def setblocking(self, waits: bool) -> None:
        self._timeout = None if waits else 0

    def fileno(self) -> int:
        """A number that no other open socket has, or -1 once it is closed."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def signals(self) -> list[Any]:
        """What `multiprocessing.connection.wait` finds ready when this is."""
        raise NotImplementedError

    def accept(self) -> tuple["Socket", None]:
        raise OSError(errno.EINVAL, "the pipe does not listen")

    def receive(self, longest: int) -> tuple[bytes, list[int]]:
        raise OSError(errno.ENOTCONN, "the pipe is not connected")

    def recv(self, longest: int) -> bytes:
        return self.receive(longest)[0]

    def _wait(self) -> None:
        if not ready([self], self._timeout):
            raise BlockingIOError if self._timeout == 0 else TimeoutError("timed out")


def ready(sockets: list[Socket], seconds: float | None) -> list[Socket]:
    """Those that have a caller or a message, or have ended. Ctrl-C interrupts the wait."""
    deadline = None if seconds is None else time.monotonic() + seconds
    owners = {signal: each for each in sockets for signal in each.signals()}
    signals, found = list(owners), list[Any]()
    while True:
        left = None if deadline is None else max(0, deadline - time.monotonic())
        if not 0 < len(signals) <= _MOST_WAITED_FOR:
            for start in range(0, len(signals), _MOST_WAITED_FOR):
                found += connection.wait(signals[start : start + _MOST_WAITED_FOR], 0)
            if not found:
                time.sleep(_TURN_SECONDS if left is None else min(left, _TURN_SECONDS))
        else:
            with contextlib.suppress(InterruptedError):  # the program's handler has let it go on
                found = connection.wait(signals, left)
        if found or left == 0:
            return list(dict.fromkeys(owners[signal] for signal in found))


class Connection(Socket):
    def __init__(self, handle: int, peer: int | None) -> None:
        self._pipe: Any = connection.PipeConnection(handle)
        self.peer = peer  # its process, unless that is another user's

    def fileno(self) -> int:
        return -1 if self._pipe.closed else int(self._pipe.fileno())

    def close(self) -> None:
        self._pipe.close()

    def signals(self) -> list[Any]:
        return [self._pipe]

    def send(self, message: bytes, handle: int | None) -> None:
        if handle is None or self.peer is None:
            self._pipe.send_bytes(_HANDED_OVER.pack(0) + message)
            return
        receiver = _winapi.OpenProcess(_winapi.PROCESS_DUP_HANDLE, False, self.peer)
        try:
            _winapi.PeekNamedPipe(self.fileno())  # it has not ended, so that id was still its own
            copy = reduction.duplicate(handle, receiver)
            try:
                self._pipe.send_bytes(_HANDED_OVER.pack(copy) + message)
            except OSError:
                here, options = _winapi.GetCurrentProcess(), _winapi.DUPLICATE_CLOSE_SOURCE
                _winapi.CloseHandle(
                    _winapi.DuplicateHandle(receiver, copy, here, 0, False, options)
                )
                raise
        finally:
            _winapi.CloseHandle(receiver)

    def receive(self, longest: int) -> tuple[bytes, list[int]]:
        try:
            self._wait()
            message = self._pipe.recv_bytes()
        except (EOFError, BrokenPipeError):
            return b"", []
        (handle,) = _HANDED_OVER.unpack_from(message)
        return message[_HANDED_OVER.size :][:longest], [handle] if handle else []


def _process_at(end: Any, handle: int) -> int:
    pid = DWORD()
    end(handle, pid)
    return pid.value


def call(address: str) -> Connection:
    """Raises BlockingIOError if every instance has a caller."""
    access = _winapi.GENERIC_READ | _winapi.GENERIC_WRITE
    flags = _winapi.FILE_FLAG_OVERLAPPED | _SECURITY_SQOS_PRESENT
    try:
        handle = _winapi.CreateFile(address, access, 0, 0, _winapi.OPEN_EXISTING, flags, 0)
    except FileNotFoundError:
        raise ConnectionRefusedError(errno.ECONNREFUSED, "no pipe has the name", address) from None
    except OSError as error:
        if error.winerror == _winapi.ERROR_PIPE_BUSY:
            raise BlockingIOError(errno.EAGAIN, "the pipe is busy", address) from None
        raise
    try:
        _winapi.SetNamedPipeHandleState(handle, _winapi.PIPE_READMODE_MESSAGE, None, None)
        server = _process_at(_server_of, handle)
        return Connection(handle, server if security.is_owned_by_this_user(handle) else None)
    except OSError as error:  # the server has just closed its end
        _winapi.CloseHandle(handle)
        raise ConnectionRefusedError(errno.ECONNREFUSED, error.strerror, address) from None


class _Instance:
    """Takes one caller, from the moment of its creation."""

    def __init__(self, address: str, is_first: bool = False) -> None:
        self.handle = _winapi.CreateNamedPipe(
            address,
            _winapi.PIPE_ACCESS_DUPLEX
            | _winapi.FILE_FLAG_OVERLAPPED
            | (_winapi.FILE_FLAG_FIRST_PIPE_INSTANCE if is_first else 0),
            _winapi.PIPE_TYPE_MESSAGE | _winapi.PIPE_READMODE_MESSAGE | _PIPE_REJECT_REMOTE_CLIENTS,
            _winapi.PIPE_UNLIMITED_INSTANCES,
            _BUFFER,
            _BUFFER,
            0,
            security.only_this_user(_FILE_ALL_ACCESS),
        )
        self.arrival: Any = None

    def expect(self) -> None:
        while self.arrival is None:
            try:
                self.arrival = _winapi.ConnectNamedPipe(self.handle, overlapped=True)
            except OSError as error:
                if error.winerror != _winapi.ERROR_NO_DATA:
                    raise
                _disconnect(self.handle)  # its caller has come and gone

    def has_caller(self) -> bool:
        if _winapi.WaitForSingleObject(self.arrival.event, 0) == _winapi.WAIT_TIMEOUT:
            return False
        try:
            if self.arrival.GetOverlappedResult(True)[1] != _winapi.ERROR_OPERATION_ABORTED:
                return True
        except OSError:  # accepting it is the way to be rid of it
            return True
        self.arrival = None  # Windows cancels what a thread has begun when the thread ends
        self.expect()
        return self.has_caller()

    def close(self) -> None:
        if self.arrival:
            with contextlib.suppress(OSError):
                self.arrival.cancel()
                self.arrival.GetOverlappedResult(True)
        _winapi.CloseHandle(self.handle)


class _Arrival(int):
    """An instance's event, which stays open while someone waits for it."""

    operation: object


class Listener(Socket):
    """Holds a pipe's name. Raises PermissionError if another has it."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._lock = threading.RLock()
        self._instances: list[_Instance] = []
        self._instances.append(_Instance(address, is_first=True))

    def __del__(self) -> None:
        self.close()

    def listen(self) -> None:
        with self._lock:
            while len(self._instances) < BACKLOG:
                self._instances.append(_Instance(self._address))

    def fileno(self) -> int:
        return id(self) | 1 if self._instances else -1  # no handle is odd

    def close(self) -> None:
        with self._lock:
            while self._instances:
                self._instances.pop().close()

    def signals(self) -> list[Any]:
        with self._lock:
            if not self._instances:
                raise OSError(errno.EBADF, "the pipe is closed")
            events = []
            for each in self._instances:
                each.expect()
                events.append(_Arrival(each.arrival.event))
                events[-1].operation = each.arrival
            return events

    def accept(self) -> tuple[Socket, None]:
        while True:
            self._wait()
            with self._lock:
                called = (each for each in self._instances if each.arrival and each.has_caller())
                if (instance := next(called, None)) is None:
                    continue
                self._instances.append(_Instance(self._address))
                self._instances.remove(instance)
            accepted = Connection(instance.handle, None)
            with contextlib.suppress(OSError):  # it has left
                accepted.peer = _process_at(_client_of, instance.handle)
            return accepted, None
