"""Answers the processes of this user that call at a socket, each with one request."""

import contextlib
import time
from collections.abc import Callable

from tessalloc._os import sockets
from tessalloc._support import threads

LONGEST_MESSAGE = 2000
_PATIENCE_SECONDS = 10

Answer = Callable[[sockets.Socket, str], None]


def _converse(connection: sockets.Socket, answer: Answer) -> None:
    with connection, contextlib.suppress(OSError):  # it has stopped waiting
        if sockets.peer_of_this_user(connection) is not None:
            connection.settimeout(_PATIENCE_SECONDS)
            answer(connection, connection.recv(LONGEST_MESSAGE).decode(errors="replace"))


def those_waiting(listener: sockets.Socket, answer: Answer) -> None:
    listener.setblocking(False)
    with contextlib.suppress(OSError):
        while True:
            _converse(listener.accept()[0], answer)


def _serve(listener: sockets.Socket, answer: Answer) -> None:
    while listener.fileno() >= 0:
        try:
            sockets.wait_for_caller(listener)
            is_paused = threads.pause_collector()
            try:
                if listener.fileno() >= 0:
                    _converse(listener.accept()[0], answer)
            finally:
                threads.resume_collector(is_paused)
        except (OSError, ValueError):  # out of descriptors, or shut
            time.sleep(0.1)


def in_background(listener: sockets.Socket, answer: Answer) -> None:
    """Until the socket is shut."""
    listener.setblocking(False)
    threads.start_unseen(_serve, listener, answer)
