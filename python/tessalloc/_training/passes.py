"""Finds epochs and phases from passes over data loaders and from the optimizers' steps.

A pass trains if a step falls between two of its batches. Of the passes that train at one time, the
oldest leads, and an epoch ends when the leader's successor begins. The end of a pass is no sign,
since trainers fetch ahead, stop early, and evaluate afterwards.
"""

from dataclasses import dataclass

from tessalloc._training import progress


@dataclass(eq=False)
class Source:
    """One data loader."""

    trains: bool = False


@dataclass(eq=False)
class Pass:
    source: Source
    length: int  # 0 if unknown
    began: int  # in steps, like the next
    last_batch: int = -1
    batches: int = 0
    trains: bool = False


class Passes:
    def __init__(self) -> None:
        self._steps = 0
        self._epoch_began = 0
        self._leader: Pass | None = None
        self._follower: Pass | None = None  # the oldest other one that trains
        self._latest: Pass | None = None
        self._latest_had_gradients = False
        self._counted: int | None = None  # by id, like the next
        self._passed_over: set[int] = set()

    def begin(self, source: Source, length: int) -> Pass:
        fresh = Pass(source, length, self._steps)
        leader, follower = self._leader, self._follower
        if leader and leader.source is source:
            # A small loader that is cycled beside a large one hands the lead over.
            if follower and follower.began <= leader.began and self._is_in_mid_pass(follower):
                self._leader, self._follower = follower, None
            else:
                self._lead(fresh)
        return fresh

    def note_batch(self, current: Pass, with_gradients: bool) -> None:
        if current.batches and current.last_batch < self._steps and not current.trains:
            self._note_training(current)
        current.batches += 1
        current.last_batch = self._steps
        self._latest, self._latest_had_gradients = current, with_gradients
        # Before the first step, nothing but the gradient mode tells a sanity check from training.
        trains = current.source.trains or (self._leader is None and with_gradients)
        progress.detected_phase("train" if trains else "eval")

    def note_optimizer_step(self, optimizer: object) -> None:
        """Counts the steps of one optimizer, since a loop may have several, and they may wrap each
        other. Another takes over when it steps first after a batch, or twice in a row."""
        takes_over = self.has_new_batch() or id(optimizer) in self._passed_over
        if takes_over or self._counted in (None, id(optimizer)):
            self._counted = id(optimizer)
            self._passed_over.clear()
            self.note_step()
        else:
            self._passed_over.add(id(optimizer))

    def has_new_batch(self) -> bool:
        return self._latest is not None and self._latest.last_batch == self._steps

    def note_step(self) -> None:
        self._steps += 1
        # A pass may be too short for a step to fall inside it.
        if self._leader is None and self._latest and self._latest_had_gradients:
            self._leader = self._latest
            self._leader.source.trains = True
        progress.detected_phase("train")
        leader = self._leader
        progress.detected_step(leader.batches / leader.length if leader and leader.length else 0)

    def _is_in_mid_pass(self, other: Pass) -> bool:
        return other.last_batch >= self._steps - 1 and other.batches != other.length

    def _note_training(self, current: Pass) -> None:
        current.trains = current.source.trains = True
        leader = self._leader
        if leader is None:
            self._leader = current
        elif leader is current:
            return
        elif leader.last_batch < current.began:
            self._lead(current)  # a loader that is made anew for each epoch
        elif not (self._follower and self._is_in_mid_pass(self._follower)):
            self._follower = current

    def _lead(self, successor: Pass) -> None:
        if successor.began > self._epoch_began:
            self._epoch_began = successor.began
            progress.detected_epoch()
        self._leader, self._follower = successor, None
