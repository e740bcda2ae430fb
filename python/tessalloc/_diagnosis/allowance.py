"""Bounds the share of a job's time that goes into work which it may never use."""

import time


class Allowance:
    """A few turns at once, and then one for each 200 times that the last one took."""

    def __init__(self, turns: int) -> None:
        self._most = turns
        self._turns = float(turns)
        self._seconds_per_turn = 1.0
        self._updated = time.monotonic()

    def turns(self) -> float:
        now = time.monotonic()
        earned = (now - self._updated) / self._seconds_per_turn
        self._turns, self._updated = min(self._most, self._turns + earned), now
        return self._turns

    def spend(self, began: float) -> None:
        """`began` is by time.monotonic()."""
        self._seconds_per_turn = max(200 * (time.monotonic() - began), 1e-3)
        self._turns = max(0.0, self.turns() - 1)
