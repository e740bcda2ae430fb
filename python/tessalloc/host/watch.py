"""The watchdog's loop. Each reading is taken as often as its cost allows."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any

from tessalloc._native.structs import Switches
from tessalloc._os import other_processes, processes, sockets
from tessalloc.host import curves, diagnosis, hangs, reporter, sampling, uncovered
from tessalloc.host.alarms import Alarms
from tessalloc.host.deaths import Deaths
from tessalloc.host.peaks import Peak, Peaks
from tessalloc.host.reports import Reports
from tessalloc.host.sampling import Member, Resource

_TICK_SECONDS = 0.25
_CPU_SHARE = 0.005  # for each of the slower readings
_QUESTION_SECONDS = 1.0
_PEAKS_SECONDS = 0.4  # the kernel remembers them, so every other tick will do
_ROWS_PER_AGE = 1000  # so that a week's log stays small
_LOOKS_PER_AGE = 20  # for a Python without Tessalloc, which mostly starts early
# A smaller peak is noise. The first two are shares of the job's memory.
_PEAK_THAT_IS_OVER, _PEAK_THAT_LASTS, _LEAST_PEAK = 0.02, 0.1, 8 << 20


class _Pace:
    def __init__(self) -> None:
        self.due = 0.0

    @contextlib.contextmanager
    def paying(self, shortest: float) -> Iterator[None]:
        before = time.process_time()
        yield
        self.due = time.monotonic() + max(shortest, (time.process_time() - before) / _CPU_SHARE)


def _total(members: list[Member]) -> int:
    return sum(each.share for each in members)


class Watch:
    def __init__(
        self,
        root: int,
        listener: sockets.Socket,
        switches: Switches,
        record: curves.Writer | None,
    ) -> None:
        self._root = root
        self._reports = Reports(listener)
        self._host_limit: int = switches.host_limit
        self._stall_seconds: float = switches.stall_seconds
        self._log = record
        self._alarms = Alarms(self._stall_seconds, self._say)
        self._hangs = hangs.Hangs(self._stall_seconds, self._reports, self._say)
        self._deaths = Deaths(self._reports, self._say, self._explain_refusal)
        self._peaks = Peaks(root)
        self._began = self._last_progress = self._next_question = time.monotonic()
        self._next_look_for_hangs = 0 if math.isfinite(self._stall_seconds) else math.inf
        self._tree_pace, self._pages_pace, self._peaks_pace = _Pace(), _Pace(), _Pace()
        self._lookout, self._lookout_pace = uncovered.Lookout(), _Pace()
        self._processes: list[Any] = []
        self._walked: list[Member] = []
        self._has_workers = False
        self._needs_causes = bool(self._host_limit or record)
        self._needs_total = self._needs_causes or reporter.is_summary_wanted(switches)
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
                self._serve_requests()
                self._reports.listen(left)

    def _look(self, root: Any) -> None:
        now, resources = time.monotonic(), []
        if now >= self._tree_pace.due:
            with self._tree_pace.paying(_TICK_SECONDS):
                self._processes = sampling.tree(root)
                resources += sampling.descriptors(self._processes)
                self._reports.refresh()  # which lets go of the processes that have ended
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
        self._look_at_memory(now, resources)
        self._deaths.look(now)
        if now >= self._next_look_for_hangs:
            self._next_look_for_hangs = now + self._stall_seconds / hangs.LOOKS_PER_STALL
            self._ask()
            self._hangs.look(time.monotonic(), self._known_processes())

    def _known_processes(self) -> list[Any]:
        """With those that have reported since the last search, which is slow on a large machine."""
        for pid in self._reports.by_pid.keys() - {each.pid for each in self._processes}:
            with contextlib.suppress(*other_processes.UNREADABLE):
                self._processes.append(other_processes.find(pid))
        return self._processes

    def _look_at_memory(self, now: float, resources: list[Resource]) -> None:
        resources, peak = sampling.shared_resources() + resources, None
        if now >= self._peaks_pace.due:
            with self._peaks_pace.paying(_PEAKS_SECONDS):
                counted = [each for each in resources if each.counts_all_memory]
                peak = self._peaks.look(self._known_processes(), counted)
        least = max(_LEAST_PEAK, _PEAK_THAT_IS_OVER * _total(self._walked))
        brief = []  # resources as they were at the peak, and what has been freed since
        if peak and peak.excess > least:
            brief = [(each, peak.excess) for each in peak.resources]
        if self._needs_total and (now >= self._pages_pace.due or self._is_news(peak, least)):
            resources += self._walk(now, resources, peak)
            at_peak = peak.members(self._walked) if peak else []
            if (freed := _total(at_peak) - _total(self._walked)) > least:
                brief += [(each, freed) for each in self._budget(at_peak)]
        for resource in resources:
            self._alarms.note(now, resource, self._has_workers, self._members)
        for resource, freed in brief:
            self._alarms.note_peak(resource, freed, peak.pid if peak else None)

    def _is_news(self, peak: Peak | None, least: float) -> bool:
        """Whether it is worth a walk over the job's pages out of turn."""
        if not peak:
            return False
        walked, total = {each.pid: each.anonymous for each in self._walked}, _total(self._walked)
        rise = sum(max(0, level - walked.get(pid, 0)) for pid, level in peak.levels.items())
        crosses_limit = total < diagnosis.SHORT_MEMORY * self._host_limit <= total + rise
        return peak.excess > least or crosses_limit or rise > max(least, _PEAK_THAT_LASTS * total)

    def _walk(self, now: float, resources: list[Resource], peak: Peak | None) -> list[Resource]:
        """Reads each process's pages, and returns the use of `host_limit`."""
        with self._pages_pace.paying((now - self._began) / _ROWS_PER_AGE):
            walked = self._members() if self._needs_causes else sampling.members(self._processes)
        self._walked, budget = walked, self._budget(walked)
        at_peak = peak.members(walked) if peak else []
        for members in (at_peak, walked) if _total(at_peak) > _total(walked) else (walked,):
            self._note_peak(members)
            self._add_row(now, resources + budget, members)
        return budget

    def _budget(self, members: list[Member]) -> list[Resource]:
        cache = sum(each.mapped_files for each in members)
        budget = Resource(sampling.HOST_LIMIT, _total(members), self._host_limit, cache)
        return [budget] if self._host_limit else []

    def _ask(self) -> None:
        self._reports.refresh()
        reports = self._reports.all()
        self._last_progress = max([self._last_progress, *(r["last_progress"] for r in reports)])
        workers = [each for each in reports if each["is_worker"]]
        self._has_workers = bool(workers)
        self._alarms.workers_are_starting = any(each.get("is_starting") for each in workers) or (
            any(wait["starts_workers"] for each in reports for wait in each["waits"])
        )

    def _members(self) -> list[Member]:
        self._processes = sampling.tree(self._processes[0]) if self._processes else []
        self._ask()
        members = sampling.members(self._processes)
        for member in members:
            member.report = self._reports.of(member.pid)
        return members

    def _explain_refusal(self) -> list[str]:
        members = self._members()
        return diagnosis.explain_refusal(
            sampling.shared_resources() + self._budget(members), members
        )

    def _serve_requests(self) -> None:
        """They come from processes that are about to end."""
        requests, self._reports.requests = self._reports.requests, []
        if not requests:
            return
        for caller, request in requests:
            self._deaths.note_error(caller.pid, request.get("last_look", {}))
        self._deaths.look(time.monotonic())
        self._peaks_pace.due = 0
        self._look_at_memory(time.monotonic(), [])
        for caller, request in requests:
            since = request.get("summary_since")
            self._reports.reply(caller, {} if since is None else self._summarise(since))

    def _note_peak(self, members: list[Member]) -> None:
        if (used := _total(members)) > self._peak["peak_bytes"]:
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
        memory = [each for each in resources if each.is_memory and not each.pid]
        tightest = min(memory, key=lambda each: each.limit - each.used)
        self._log.add(
            seconds=round(now - self._began, 2),
            main=_total([each for each in members if not each.is_worker]),
            workers=_total([each for each in members if each.is_worker]),
            slack=diagnosis.attribute(members).slack,
            page_cache=tightest.cache,
            shm=sum(each.used for each in resources if each.name == sampling.SHM),
            limit=tightest.limit,
        )

    def _say(self, text: str) -> None:
        text = text.encode(errors="backslashreplace").decode()  # a path need not be Unicode
        if self._log:
            self._log.add(warning=text)
        processes.write_to_stderr(f"tessalloc: watchdog: {text}\n")
