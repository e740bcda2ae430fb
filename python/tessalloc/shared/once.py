"""Elects one builder for each key: whoever binds its socket. The others queue at that socket, and
are handed the file, or the builder's error. If the builder dies, the kernel tells them."""

import contextlib
import errno
import hashlib
import os
import socket
import threading
import time
from collections.abc import Callable

from tessalloc._core import TessallocError
from tessalloc.host import sockets
from tessalloc.shared import job
from tessalloc.shared.pack import Pack

_LONGEST_MESSAGE = 2000
_ELECTION_SECONDS = 10

_obtained: dict[str, Pack] = {}
_building: dict[str, int] = {}  # the thread, by key
_listeners: set[socket.socket] = set()


def _forget_builds() -> None:
    """A fork that kept a socket would keep the others waiting after the builder's death."""
    while _listeners:
        _listeners.pop().close()
    _building.clear()


os.register_at_fork(after_in_child=_forget_builds)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _answer(listener: socket.socket, message: bytes, descriptors: list[int]) -> None:
    connection, _ = listener.accept()
    with connection, contextlib.suppress(OSError):  # it has stopped waiting
        if sockets.peer_of_this_user(connection) is not None:
            socket.send_fds(connection, [message], descriptors, socket.MSG_NOSIGNAL)


def _serve(listener: socket.socket, built: Pack) -> None:
    while listener.fileno() >= 0:
        try:
            _answer(listener, b"built", [built.descriptor])
        except OSError:  # out of descriptors
            time.sleep(0.1)


def _answer_those_waiting(listener: socket.socket, message: bytes, descriptors: list[int]) -> None:
    listener.setblocking(False)
    with contextlib.suppress(OSError):
        while True:
            _answer(listener, message, descriptors)
    listener.setblocking(True)


def _build(key: str, listener: socket.socket, build: Callable[[], Pack]) -> Pack:
    _listeners.add(listener)
    _building[key] = threading.get_ident()
    try:
        listener.listen(socket.SOMAXCONN)
        built = build()
    except BaseException as error:
        reason = f"{type(error).__name__}: {error}".encode(errors="replace")
        _answer_those_waiting(listener, reason[:_LONGEST_MESSAGE], [])
        _listeners.discard(listener)
        listener.close()
        raise
    finally:
        _building.pop(key, None)
    mark = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    _listeners.add(mark)
    with contextlib.suppress(OSError):
        mark.bind(listener.getsockname())
    _answer_those_waiting(listener, b"built", [built.descriptor])  # before this process can exit
    threading.Thread(None, _serve, "tessalloc-once", (listener, built), daemon=True).start()
    return built


def _is_built(name: str) -> bool:
    """The builder marks that with a second socket: each type has names of its own."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(sockets.address(name)) == 0


def _receive(key: str, connection: socket.socket, was_built: bool) -> Pack | None:
    """None if the builder has merely ended, after a build that went well."""
    builder = sockets.peer_of_this_user(connection)
    if builder is None:
        raise TessallocError(f"SharedList {key!r}: another user's process has taken its name")
    message, descriptors = b"", list[int]()
    with contextlib.suppress(ConnectionResetError):
        message, descriptors, *_ = socket.recv_fds(connection, _LONGEST_MESSAGE, 1)
    if descriptors:
        return Pack(descriptors[0])
    if message == b"built":
        raise OSError(errno.EMFILE, f"no file descriptor is left for SharedList {key!r}")
    if was_built:
        return None
    outcome = f"failed with {message.decode(errors='replace')}" if message else "died"
    raise TessallocError(f"process {builder}, which was building SharedList {key!r}, {outcome}")


def _build_or_receive(key: str, name: str, build: Callable[[], Pack]) -> Pack:
    deadline = time.monotonic() + _ELECTION_SECONDS
    while True:
        own = sockets.new()
        try:
            own.bind(sockets.address(name))
        except OSError as error:
            with own, contextlib.suppress(ConnectionRefusedError):  # it is not listening yet
                if error.errno != errno.EADDRINUSE:
                    raise
                was_built = _is_built(name)
                own.connect(sockets.address(name))
                if received := _receive(key, own, was_built):
                    return received
                continue
        else:
            return _build(key, own, build)
        if time.monotonic() > deadline:
            raise TessallocError(f"SharedList {key!r}: the process that has its name is silent")
        time.sleep(0.01)


def obtain(key: str, build: Callable[[], Pack]) -> Pack:
    if not isinstance(key, str):
        raise TypeError(f"a SharedList's key is a string, not {type(key).__name__}")
    if _building.get(key) == threading.get_ident():
        raise TessallocError(f"SharedList {key!r} is asked for by its own build function")
    if key not in _obtained:
        # Lightning starts the other ranks from the first, maybe long after that has built it.
        inherited = f"TESSALLOC_ONCE_{_digest(key)[:16]}"
        name = os.environ.get(inherited) or _digest(os.geteuid(), job.identity(), key)
        _obtained[key] = _build_or_receive(key, name, build)
        os.environ[inherited] = name
    return _obtained[key]
