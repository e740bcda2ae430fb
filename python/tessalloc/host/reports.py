"""The watchdog's end of the connection to each process's reporter."""

import contextlib
import json
import time
from collections.abc import Callable

from tessalloc._os import sockets
from tessalloc.host import reporter

_REPLY_SECONDS = 0.3


class Reports:
    def __init__(self, listener: sockets.Socket, summarise: Callable[[float], object]) -> None:
        """`summarise` answers `reporter.ask_for_summary`."""
        self._summarise = summarise
        listener.setblocking(False)
        self._listener = listener
        self._connections: dict[int, tuple[sockets.Socket, int]] = {}  # by descriptor
        self._events = sockets.Readiness()
        self._events.add(listener)
        self._asked: set[int] = set()
        self.latest: dict[int, dict[str, float]] = {}

    def listen(self, seconds: float) -> None:
        for descriptor in self._events.wait(seconds):
            if descriptor == self._listener.fileno():
                self._accept()
            else:
                self._read(descriptor)

    def refresh(self) -> None:
        """A process that is stuck keeps its last report, and is not asked twice."""
        fresh = self._connections.keys() - self._asked
        self._asked |= fresh
        for descriptor in fresh:
            with contextlib.suppress(OSError):
                sockets.send(self._connections[descriptor][0], reporter.QUESTION)
        deadline = time.monotonic() + _REPLY_SECONDS
        while fresh & self._asked and (left := deadline - time.monotonic()) > 0:
            self.listen(left)

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError:  # out of descriptors
            time.sleep(_REPLY_SECONDS)
            return
        if pid := sockets.peer_of_this_user(connection):
            self._connections[connection.fileno()] = connection, pid
            self._events.add(connection)
        else:
            connection.close()

    def _read(self, descriptor: int) -> None:
        connection, pid = self._connections[descriptor]
        self._asked.discard(descriptor)
        try:
            message = json.loads(connection.recv(4096))
            if "summary_since" not in message:
                self.latest[pid] = message
                return
            sockets.send(connection, json.dumps(self._summarise(message["summary_since"])).encode())
        except (OSError, ValueError):  # it has ended
            self.latest.pop(pid, None)
        self._events.remove(connection)
        self._connections.pop(descriptor)[0].close()
