"""The watchdog's loop. Each reading is taken as often as its cost allows."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from tessalloc._native.structs import Switches
from tessalloc._os import other_processes, processes, sockets
from tessalloc.host import curves, diagnosis, reporter, sampling, uncovered
from tessalloc.host.alarms import Alarms
from tessalloc.host.reports import Reports
from tessalloc.host.sampling import Member, Resource

_TICK_SECONDS = 0.25
_CPU_SHARE = 0.005  # for each of the slower readings
_QUESTION_SECONDS = 1.0
_ROWS_PER_AGE = 1000  # so that a week's log stays small
_LOOKS_PER_AGE = 20  # for a Python without Tessalloc, which mostly starts early


class _Pace:
    def __init__(self) -> None:
        self.due = 0.0

    @contextlib.contextmanager
    def paying(self, shortest: float) -> Iterator[None]:
        before = time.process_time()
        yield
        self.due = time.monotonic() + max(shortest, (time.process_time() - before) / _CPU_SHARE)


class Watch:
    def __init__(
        self,
        root: int,
        listener: sockets.Socket,
        switches: Switches,
        record: curves.Writer | None,
    ) -> None:
        self._root = root
        self._reports = Reports(listener, self._summarise)
        self._host_limit: int = switches.host_limit
        self._log = record
        self._alarms = Alarms(switches.stall_seconds, self._say)
        self._began = self._last_progress = self._next_question = time.monotonic()
        self._tree_pace, self._pages_pace = _Pace(), _Pace()
        self._lookout, self._lookout_pace = uncovered.Lookout(), _Pace()
        self._processes: list[Any] = []
        self._has_workers = False
        self._finds_peak = reporter.is_summary_wanted(switches)
        self._peak = {"peak_bytes": 0, "processes": 0}
        self._summarised_at = 0.0

    def run(self) -> None:
        try:
            root = other_processes.find(self._root)
        except other_processes.UNREADABLE:  # the job has ended already
            return
        while other_processes.is_alive(root):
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
        needs_causes = self._host_limit or self._log
        if (needs_causes or self._finds_peak) and now >= self._pages_pace.due:
            with self._pages_pace.paying((now - self._began) / _ROWS_PER_AGE):
                members = self._members() if needs_causes else sampling.members(self._processes)
            self._note_peak(members)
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

    def _note_peak(self, members: list[Member]) -> None:
        if (used := sum(each.share for each in members)) > self._peak["peak_bytes"]:
            self._peak = {"peak_bytes": used, "processes": len(members)}

    def _summarise(self, since: float) -> dict[str, int]:
        """Of the processes that were alive together, only the first to ask prints the summary."""
        if self._summarised_at > since:
            return {"is_printed": True}
        self._summarised_at = time.monotonic()
        self._note_peak(sampling.members(self._processes))
        return {"is_printed": False, **self._peak}

    def _add_row(self, now: float, resources: list[Resource], members: list[Member]) -> None:
        if not self._log or not members:
            return
        memory = [each for each in resources if each.name in sampling.MEMORY]
        tightest = min(memory, key=lambda each: each.limit - each.used)
        self._log.add(
            seconds=round(now - self._began, 2),
            main=sum(each.share for each in members if not each.is_worker),
            workers=sum(each.share for each in members if each.is_worker),
            slack=diagnosis.attribute(members).slack,
            page_cache=tightest.cache,
            shm=sum(each.used for each in resources if each.name == sampling.SHM),
            limit=tightest.limit,
        )

    def _say(self, text: str) -> None:
        if self._log:
            self._log.add(warning=text)
        processes.write_to_stderr(f"tessalloc: watchdog: {text}\n")
