"""The watchdog's loop. Each reading is taken as often as its cost allows."""

import contextlib
import json
import os
import select
import socket
import time
from collections.abc import Iterator
from typing import Any

import psutil

from tessalloc import _core
from tessalloc.host import curves, diagnosis, sampling, sockets, uncovered
from tessalloc.host.alarms import Alarms
from tessalloc.host.sampling import Member, Resource

_TICK_SECONDS = 0.25
_CPU_SHARE = 0.005  # for each of the dearer readings
_QUESTION_SECONDS, _REPLY_SECONDS = 1.0, 0.3
_ROWS_PER_AGE = 1000  # so that a week's record stays small
_LOOKS_PER_AGE = 20  # for a Python without Tessalloc, which mostly starts early


class _Pace:
    def __init__(self) -> None:
        self.due = 0.0

    @contextlib.contextmanager
    def paying(self, shortest: float) -> Iterator[None]:
        before = time.process_time()
        yield
        self.due = time.monotonic() + max(shortest, (time.process_time() - before) / _CPU_SHARE)


class _Reports:
    """The other end of each process's reporter."""

    def __init__(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._listener = listener
        self._connections: dict[int, tuple[socket.socket, int]] = {}  # by descriptor
        self._events = select.poll()
        self._events.register(listener, select.POLLIN)
        self._asked: set[int] = set()
        self.latest: dict[int, dict[str, float]] = {}

    def listen(self, seconds: float) -> None:
        for descriptor, _ in self._events.poll(1000 * max(0, seconds)):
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
                self._connections[descriptor][0].send(b"?", socket.MSG_NOSIGNAL)
        deadline = time.monotonic() + _REPLY_SECONDS
        while fresh & self._asked and (left := deadline - time.monotonic()) > 0:
            self.listen(left)

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError:  # out of descriptors
            time.sleep(_TICK_SECONDS)
            return
        if pid := sockets.peer_of_this_user(connection):
            self._connections[connection.fileno()] = connection, pid
            self._events.register(connection, select.POLLIN)
        else:
            connection.close()

    def _read(self, descriptor: int) -> None:
        connection, pid = self._connections[descriptor]
        self._asked.discard(descriptor)
        try:
            self.latest[pid] = json.loads(connection.recv(4096))
        except (OSError, ValueError):  # it has ended
            self._events.unregister(descriptor)
            self._connections.pop(descriptor)[0].close()
            self.latest.pop(pid, None)


class Watch:
    def __init__(
        self,
        root: int,
        listener: socket.socket,
        switches: _core.Switches,
        record: curves.Writer | None,
    ) -> None:
        self._root = root
        self._reports = _Reports(listener)
        self._host_limit: int = switches.host_limit
        self._record = record
        self._alarms = Alarms(switches.stall_seconds, self._say)
        self._began = self._last_progress = self._next_question = time.monotonic()
        self._tree_pace, self._pages_pace = _Pace(), _Pace()
        self._lookout, self._lookout_pace = uncovered.Lookout(), _Pace()
        self._processes: list[Any] = []
        self._has_workers = False

    def run(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            root = psutil.Process(self._root)
            while root.is_running() and root.status() != psutil.STATUS_ZOMBIE:
                self._look(root)
                deadline = time.monotonic() + _TICK_SECONDS
                while (left := deadline - time.monotonic()) > 0:
                    self._reports.listen(left)

    def _look(self, root: Any) -> None:
        now, resources = time.monotonic(), sampling.shared_resources()
        if now >= self._tree_pace.due:
            with self._tree_pace.paying(_TICK_SECONDS):
                self._processes = sampling.tree(root)
                resources += sampling.descriptors(self._processes)
            if now >= self._next_question and self._alarms.shortages(len(self._processes) > 1):
                self._next_question = now + _QUESTION_SECONDS
                self._ask()
                self._alarms.note_progress(
                    now, self._last_progress, self._has_workers, self._members
                )
        if now >= self._lookout_pace.due:
            with self._lookout_pace.paying(
                max(_TICK_SECONDS, (now - self._began) / _LOOKS_PER_AGE)
            ):
                if warning := self._lookout.warning(self._processes):
                    self._say(warning)
        if (self._host_limit or self._record) and now >= self._pages_pace.due:
            with self._pages_pace.paying((now - self._began) / _ROWS_PER_AGE):
                members = self._members()
            if self._host_limit:
                used = sum(each.share for each in members)
                cache = sum(each.mapped_files for each in members)
                resources.append(Resource(sampling.HOST_LIMIT, used, self._host_limit, cache))
            self._add_row(now, resources, members)
        for resource in resources:
            self._alarms.note(now, resource, self._has_workers, self._members)

    def _ask(self) -> None:
        self._reports.refresh()
        for report in self._reports.latest.values():
            self._last_progress = max(self._last_progress, report["last_progress"])
        self._has_workers = any(report["is_worker"] for report in self._reports.latest.values())

    def _members(self) -> list[Member]:
        self._processes = sampling.tree(self._processes[0]) if self._processes else []
        self._ask()
        members = sampling.members(self._processes)
        for member in members:
            member.report = self._reports.latest.get(member.pid, {})
        return members

    def _add_row(self, now: float, resources: list[Resource], members: list[Member]) -> None:
        if not self._record or not members:
            return
        memory = [each for each in resources if each.name in sampling.MEMORY]
        tightest = min(memory, key=lambda each: each.limit - each.used)
        self._record.add(
            seconds=round(now - self._began, 2),
            main=sum(each.share for each in members if not each.is_worker),
            workers=sum(each.share for each in members if each.is_worker),
            slack=diagnosis.attribute(members).slack,
            page_cache=tightest.cache,
            shm=sum(each.used for each in resources if each.name == sampling.SHM),
            limit=tightest.limit,
        )

    def _say(self, text: str) -> None:
        if self._record:
            self._record.add(warning=text)
        with contextlib.suppress(OSError):
            os.write(2, f"tessalloc: watchdog: {text}\n".encode())
