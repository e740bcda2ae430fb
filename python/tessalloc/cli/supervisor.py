"""Runs the job of `tessalloc fit`, and ends all of its processes. See Note [Stopping a job].

It is a process of its own, so that every child and orphan that it has is the job's.
"""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from tessalloc._os import process_tree
from tessalloc._training import stopping
from tessalloc.host import watchdog

TIMED_OUT = "timed-out"  # a file
_POLL_SECONDS = 0.02
_SECONDS_FOR_OTHER_RANKS, _SECONDS_TO_REST, _SECONDS_TO_UNWIND, _SECONDS_TO_END = 10, 1, 15, 5
# At first any write is worth waiting for. After that a log is not, and a checkpoint still is.
_SECONDS_FOR_ANY_WRITE, _BYTES_OF_A_CHECKPOINT, _LONGEST_WAIT_SECONDS = 20, 1 << 20, 600

Processes = set[process_tree.Process]


class _Job:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @staticmethod
    def processes() -> Processes:
        return process_tree.below(process_tree.Process())

    def _marked(self, state: str) -> set[int]:
        return {int(path.suffix[1:]) for path in self._folder.glob(f"{state}.*")}

    def is_waiting(self) -> bool:
        return bool(self._marked(stopping.WAITING))

    def _workers(self) -> Processes:
        """Those that do the job's work, without one that only waits for others of them."""
        working, waiting = self._marked(stopping.WORKING), self._marked(stopping.WAITING)
        found = {each for each in self.processes() if each.pid in working}
        return {
            each for each in found if each.pid in waiting or not process_tree.below(each) & found
        }

    def _written(self) -> dict[str, int]:
        files = process_tree.files_being_written(self.processes())
        return {path: at for path, at in files.items() if self._folder not in Path(path).parents}

    def _wait(self, is_over: Callable[[], bool], patience: float) -> None:
        """It waits longer than its patience while files are being written."""
        began = active = time.monotonic()
        before = self._written()
        while not is_over() and (now := time.monotonic()) < min(
            active + patience, began + _LONGEST_WAIT_SECONDS
        ):
            time.sleep(_POLL_SECONDS)
            after = self._written()
            moved = sum(abs(at - before.get(path, 0)) for path, at in after.items())
            if moved >= (1 if now < began + _SECONDS_FOR_ANY_WRITE else _BYTES_OF_A_CHECKPOINT):
                active, before = now, after

    def _let_files_rest(self) -> None:
        self._wait(lambda: not self._written(), _SECONDS_TO_REST)

    def _have_all_stopped(self) -> bool:
        return {each.pid for each in self._workers()} <= self._marked(stopping.WAITING)

    def end(self) -> None:
        if self.is_waiting():
            self._wait(self._have_all_stopped, _SECONDS_FOR_OTHER_RANKS)
        # It would report the deaths that follow.
        watchers = (
            each for each in self.processes() if process_tree.name_of(each) == watchdog.NAME
        )
        process_tree.send(watchers, "SIGKILL")
        self._let_files_rest()
        workers = self._workers()
        others = self.processes().difference(workers, *map(process_tree.below, workers))
        frozen = {
            each
            for each in others
            if process_tree.is_shell(each) or process_tree.below(each) & workers
        }
        process_tree.send(frozen, "SIGSTOP")
        (self._folder / stopping.GO).touch()
        process_tree.send(workers, stopping.STOP_SIGNAL)
        self._wait(lambda: not process_tree.living(workers), _SECONDS_TO_UNWIND)
        self._let_files_rest()
        for each in self.processes():
            process_tree.interrupt(each)
        process_tree.send(frozen, "SIGCONT")
        self._wait(lambda: not self.processes(), _SECONDS_TO_END)
        process_tree.send(self.processes(), "SIGTERM")
        self._wait(lambda: not self.processes(), _SECONDS_TO_END)
        deadline = time.monotonic() + _SECONDS_TO_END
        while (left := self.processes()) and time.monotonic() < deadline:
            process_tree.send(left, "SIGKILL")
            time.sleep(_POLL_SECONDS)


def main(folder: Path, seconds: float, command: list[str]) -> int:
    """Returns the job's status, as a shell gives it."""
    process_tree.adopt_orphans()
    caller, job = os.getppid(), _Job(folder)
    signals: list[None] = []
    # A handler, unlike an ignored signal, is not passed on. So the job can be interrupted.
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if name == "SIGINT" or not process_tree.is_ignored(name):
            process_tree.call_on(name, lambda: signals.append(None))
    child, deadline = subprocess.Popen(command), time.monotonic() + seconds
    while child.poll() is None and not (job.is_waiting() or signals or os.getppid() != caller):
        if time.monotonic() > deadline:
            (folder / TIMED_OUT).touch()
            break
        time.sleep(_POLL_SECONDS)
    job.end()
    status = child.wait()
    if os.getppid() != caller:
        shutil.rmtree(folder, ignore_errors=True)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), float(sys.argv[2]), sys.argv[3:]))
