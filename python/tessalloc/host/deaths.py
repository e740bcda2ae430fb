"""Explains a loader's worker that died before it had begun to work.

torch cannot: it only sees a process that has gone, and while it still writes the dataset to that
process it sees nothing at all.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

from tessalloc._os.process_figures import Ending
from tessalloc.host.bulletin import Report
from tessalloc.host.reports import Peer, Reports

_PATIENCE_SECONDS = 60  # for the parent to begin waiting for the dead worker
_ENDING_SECONDS = 1  # between a process's last message and its exit status
_CURES = {
    "bootstrapping phase": (
        "A spawned worker imports the script anew, and so ran the training itself. Put the "
        'training under `if __name__ == "__main__":`.'
    ),
    "Can't get attribute": (
        "A spawned worker finds the dataset's classes and functions by importing them. Define them "
        "at the top level of a module, and neither in a notebook nor under the `__main__` guard."
    ),
}
_GENERAL_CURE = (
    "A spawned worker imports the script and its modules anew, and then unpickles the dataset. "
    "num_workers=0 avoids both."
)
_MAY_BLOCK = "The main process may now wait for ever to send it the dataset, so end the job."


@dataclass(eq=False)
class _Death:
    peer: Peer
    at: float
    cause: Ending | None = None


def _wait_for(dead: Peer, parent: Report) -> Report | None:
    """Nobody waits for a pool's process, or for a worker that its loader has ended on purpose."""
    for wait in parent.get("waits", []):
        is_being_started = wait["starts_workers"] and wait["since"] <= dead.report["born"]
        if dead.pid in wait["workers"] or is_being_started:
            return dict(wait)
    return None


class Deaths:
    def __init__(
        self, reports: Reports, say: Callable[[str], None], on_memory: Callable[[], list[str]]
    ) -> None:
        """`on_memory` gives the lines that say what is short and why."""
        self._reports, self._say, self._on_memory = reports, say, on_memory
        self._pending: dict[int, _Death] = {}
        self._with_error: set[Peer] = set()  # until they have ended
        self._said: set[str] = set()

    def note_error(self, pid: int, error: Report) -> None:
        """`error` is the process's `spawned.fatal_error`."""
        peer = self._reports.by_pid.get(pid)
        if peer and error and peer.report.get("is_starting"):
            cause = Ending(error["error"], error["lacks_memory"])
            self._pending[pid] = _Death(peer, time.monotonic(), cause)
            self._with_error.add(peer)

    def look(self, now: float) -> None:
        if self._pending or any(each.get("is_starting") for each in self._reports.all()):
            self._reports.refresh()
        while self._reports.ended_early:
            peer = self._reports.ended_early.pop()
            if peer in self._with_error:
                self._with_error.remove(peer)
                peer.window.close()
            else:
                self._pending[peer.pid] = _Death(peer, now)
        for pid, death in list(self._pending.items()):
            if self._is_settled(now, death):
                del self._pending[pid]
                if pid not in self._reports.by_pid:
                    death.peer.window.close()

    def _is_settled(self, now: float, death: _Death) -> bool:
        peer = death.peer
        death.cause = death.cause or peer.window.ending()
        parent = self._reports.of(peer.report["parent"])
        if not parent.get("has_loader") or now - death.at > _PATIENCE_SECONDS:
            return True
        wait = _wait_for(peer, parent)
        if not wait or not (death.cause or now - death.at > _ENDING_SECONDS):
            return False
        cause = death.cause or Ending("it left no error")
        # Ctrl-C reaches every process, and a parent that fails to pickle closes the pipe early.
        if not cause.text.startswith(("KeyboardInterrupt", "EOFError: Ran out of input")):
            self._explain(peer.pid, cause, wait)
        return True

    def _explain(self, pid: int, cause: Ending, wait: Report) -> None:
        cure = next((text for sign, text in _CURES.items() if sign in cause.text), _GENERAL_CURE)
        kind = "memory" if cause.suggests_no_memory else cure
        if kind in self._said:  # the other workers die alike
            return
        self._said.add(kind)
        is_last = pid not in wait["workers"]
        number = len(wait["workers"]) if is_last else wait["workers"].index(pid)
        text = cause.text.partition(". This probably means")[0].rstrip(
            "."
        )  # the cure says the rest
        which = f" {number + 1} of {wait['wanted']}" if wait["wanted"] else ""
        lines = [
            f"a loader's worker{which} (process {pid}) died while starting: {text}.",
            *(self._on_memory() if cause.suggests_no_memory else [cure]),
            *([_MAY_BLOCK] if is_last else []),
        ]
        self._say("\n  ".join(lines))
