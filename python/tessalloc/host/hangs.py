"""Shows where a process and its workers stand, if they are idle while it waits for a batch."""

import collections
import contextlib
import os
from collections.abc import Callable
from typing import Any

from tessalloc._os import other_processes
from tessalloc._os.process_figures import Activity
from tessalloc.host import spawned, stacks
from tessalloc.host.bulletin import Report
from tessalloc.host.reports import Peer, Reports
from tessalloc.host.stacks import Frame, Stack

LOOKS_PER_STALL = 8
_IDLE_CPU_SHARE = 0.05  # of one core, for each process. A loop that polls stays below
_IDLE_BYTES_PER_SECOND = 64 << 10
_UNREADABLE = (
    "  Its stack cannot be read, since its memory is closed to us or its Python is unknown."
)
_DEAD_RECEIVER = (
    "The worker that the main process is sending the dataset to has died, so this never ends."
)


def _headline(seconds: float, report: Report) -> str:
    wait = min(report["waits"], key=lambda each: each["since"], default=None)
    if wait and wait["starts_workers"] and len(wait["workers"]) < wait["wanted"]:
        awaited = f"a loader to start worker {len(wait['workers']) + 1} of {wait['wanted']}"
    elif not report["last_progress"]:
        awaited = "a loader's first batch"
    else:
        awaited = "a loader's batch"
    return (
        f"after {seconds:.0f} s the job is idle, and still waiting for {awaited}. It stands here:"
    )


def _worker_lines(found: dict[int, tuple[Stack, ...]], kind: Callable[[int], str]) -> list[str]:
    alike = collections.defaultdict(list)
    for pid, shown in sorted(found.items()):
        alike[kind(pid), shown].append(str(pid))
    lines = []
    for (name, shown), pids in alike.items():
        lines += [f"{name} {', '.join(pids)}:", *(stacks.lines_of(shown) or [_UNREADABLE])]
    return lines


class Hangs:
    def __init__(self, stall_seconds: float, reports: Reports, say: Callable[[str], None]) -> None:
        self._stall_seconds, self._reports, self._say = stall_seconds, reports, say
        self._history: collections.deque[tuple[float, dict[int, Activity]]] = collections.deque()
        self._stopped_at: dict[int, float] = {}
        self._milestones: dict[int, tuple[object, float]] = {}  # and when each was reached
        self._handled_at: dict[int, float] = {}
        self._shown: set[tuple[Frame, ...]] = set()

    def look(self, now: float, processes: list[Any]) -> None:
        """The reports must be fresh."""
        activity = other_processes.activities(processes)
        self._stopped_at |= {pid: now for pid, each in activity.items() if each.is_stopped}
        self._history.append((now, activity))
        while len(self._history) > 1 and now - self._history[1][0] >= self._stall_seconds:
            self._history.popleft()
        self._note_milestones(now)
        for peer in list(self._reports.by_pid.values()):
            if (waited := self._seconds_waited(now, peer)) >= self._stall_seconds:
                with contextlib.suppress(*other_processes.UNREADABLE):
                    self._examine(peer, waited)

    def _note_milestones(self, now: float) -> None:
        """Imports from a slow disk and a long row of workers are progress, with little CPU time."""
        earlier, self._milestones = self._milestones, {}
        for pid, peer in self._reports.by_pid.items():
            started = sum(len(wait["workers"]) for wait in peer.report["waits"])
            reached = peer.report.get("modules"), started
            before, then = earlier.get(pid, (None, now))
            self._milestones[pid] = reached, then if reached == before else now

    def _moved_at(self, pid: int) -> float:
        return self._milestones.get(pid, (None, 0))[1]

    def _seconds_waited(self, now: float, peer: Peer) -> float:
        since = min((each["since"] for each in peer.report["waits"]), default=now)
        if max(since, self._moved_at(peer.pid)) < self._handled_at.get(peer.pid, 0):
            return 0
        resumed = self._stopped_at.get(peer.pid, 0)  # as after Ctrl-Z
        return float(now - max(since, peer.report["last_progress"], resumed))

    def _is_idle(self, pid: int) -> bool:
        (then, earlier), (now, latest) = self._history[0], self._history[-1]
        if pid not in latest or now - max(then, self._moved_at(pid)) < self._stall_seconds:
            return False
        before, after = earlier.get(pid, Activity(0, 0)), latest[pid]
        return (
            not after.is_runnable  # on a crowded machine, a busy process may get little time
            and after.cpu_seconds - before.cpu_seconds < _IDLE_CPU_SHARE * (now - then)
            and after.moved_bytes - before.moved_bytes < _IDLE_BYTES_PER_SECOND * (now - then)
        )

    def _examine(self, main: Peer, waited: float) -> None:
        if not self._is_idle(main.pid):
            return
        below = other_processes.find(main.pid).children(recursive=True)
        # Where the job is a container's first process, the watchdog becomes its child.
        below = [each for each in below if each.pid != os.getpid()]
        # The rest of the job does not count: other ranks spin while they wait for this one.
        pids = [each.pid for each in below if other_processes.is_alive(each)]
        if not all(map(self._is_idle, pids)):
            return
        own = self._reports.stacks([main.pid]).get(main.pid, [])
        found = self._reports.stacks(pids)
        if any(map(stacks.is_in_a_debugger, (own, *found.values()))):
            return
        self._handled_at[main.pid] = self._history[-1][0]
        shown = {pid: stacks.worth_showing(each) for pid, each in found.items()}
        shown_of_main = stacks.worth_showing(own)
        # A loader that pauses in the same place again and again is shown once.
        places = stacks.places(sum(shown.values(), shown_of_main))
        if self._shown and places <= self._shown:
            return
        self._shown |= places | {()}  # which is where a worker waits for work
        lines = [
            _headline(waited, main.report),
            f"Main process {main.pid}:",
            *(stacks.lines_of(shown_of_main) or [_UNREADABLE]),
            *_worker_lines(shown, self._kind_of),
        ]
        if stacks.is_sending_to_a_child(own) and not self._has_receiver(main, pids):
            lines.append(_DEAD_RECEIVER)
        self._say("\n  ".join(lines))

    def _kind_of(self, pid: int) -> str:
        return "Worker" if self._reports.of(pid).get("is_worker") else "Other process"

    def _has_receiver(self, main: Peer, pids: list[int]) -> bool:
        served = {pid for wait in main.report["waits"] for pid in wait["workers"]}
        return any(
            self._reports.of(pid).get("is_starting", True)
            and spawned.FLAG in other_processes.find(pid).cmdline()
            for pid in set(pids) - served
        )
