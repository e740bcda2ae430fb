"""Puts the findings into the error, the warning of growth and `explain()`."""

import ctypes
import time
from collections.abc import Callable

from tessalloc._diagnosis import explanation, keepers, piles, refusals, stacks, verdicts
from tessalloc._diagnosis.allowance import Allowance
from tessalloc._diagnosis.effort import BRIEF, THOROUGH, Effort
from tessalloc._diagnosis.explanation import Explanation
from tessalloc._diagnosis.refusals import Finding
from tessalloc._diagnosis.scene import Copy, Scene, total
from tessalloc._native import core

Census = Callable[[Scene, Effort, BaseException | None, BaseException | None], None]
_LOOK = "Look for tensors that are kept from step to step, such as losses without .item()."
_TURNS = 8
_TOO_MANY_ERRORS = "Many requests have just been refused, so this one was not examined."


class Detective:
    def __init__(self, allocator: ctypes.c_void_p, census: Census, has_fit: bool = True) -> None:
        self._has_fit = has_fit
        self._allocator, self._census = allocator, census
        self._allowance, self._allowance_for_growth = Allowance(_TURNS), Allowance(_TURNS)
        self._harmless_up_to: dict[int, int] = {}  # live bytes, by device
        self._latest: tuple[object, Finding, list[str], bool] | None = None

    def _examine(
        self, copy: Copy, effort: Effort, error: BaseException | None, handled: BaseException | None
    ) -> tuple[Scene, piles.Piles, Explanation]:
        scene = Scene(copy)
        self._census(scene, effort, error, handled)
        unseen = [b for b in scene.blocks if b.keeper and b.keeper.source == keepers.UNSEEN]
        is_much = total(unseen) > scene.figures.live_bytes / 20
        if is_much and core.collect_cycles(self._allocator, scene.device):
            live, garbage = scene.still_live(), keepers.Keeper("", "", keepers.GARBAGE)
            for block in unseen:
                block.keeper = block.keeper if block.address in live else garbage
        found = piles.find(scene)
        return scene, found, explanation.explain(scene, found.growing + found.swelling)

    def explain(self, device: int, handled: BaseException | None) -> Explanation:
        return self._examine(Copy(self._allocator, device), THOROUGH, None, handled)[2]

    def complete_warning(self, device: int, text: str) -> str | None:
        """None if the growth is harmless. The core then asks again at each step."""
        copy = Copy(self._allocator, device)
        live, available = copy.figures.live_bytes, copy.figures.available_bytes
        if live < self._harmless_up_to.get(device, 0):
            return None
        if self._allowance_for_growth.turns() < 1:
            return None
        if core.collect_cycles(self._allocator, device) > available // 50:
            return None
        began = time.monotonic()
        scene, found, facts = self._examine(copy, BRIEF, None, None)
        self._allowance_for_growth.spend(began)
        if not facts["growth"]:
            if total(b for b in found.settled if b.role == stacks.OPTIMIZER) >= available / 50:
                self._harmless_up_to[device] = live + available // 16
                return None
            return "\n".join([f"{text} {_LOOK}", *facts.facts()])
        blocks = found.growing + found.swelling
        if not found.swelling and piles.has_paused(blocks, scene):  # as a cache does that is full
            self._harmless_up_to[device] = live + available // 256
            return None
        facts["keepers"] = explanation.keepers_of(blocks)
        cure = f"Cure: {verdicts.growth_cure(blocks, scene)}"
        return "\n".join([text, cure, *facts.facts("growth")])

    def rewrite_error(
        self,
        text: str,
        copy: Copy,
        error: BaseException | None,
        handled: BaseException | None,
        is_fatal: bool,
    ) -> str:
        """A job that catches errors in a loop gets a few examined, and a fatal one always is."""
        request, figures = copy.figures.request, copy.figures
        by_steps = refusals.by_steps(figures)
        key = (copy.device, request.stack, request.bytes, figures.live_bytes, by_steps, not handled)
        is_probe = request.bytes > figures.available_bytes
        if self._latest and self._latest[0] == key and not is_fatal:
            _, finding, facts, has_steps = self._latest
        elif is_fatal or self._allowance.turns() >= (_TURNS / 2 if is_probe else 1):
            began = time.monotonic()
            effort = THOROUGH if is_fatal else BRIEF
            scene, found, explained = self._examine(copy, effort, error, handled)
            finding = verdicts.judge(scene, found, by_steps)
            is_growth = finding.verdict == "growth" and explained["growth"]
            facts = explained.facts("growth" if is_growth else "lines")
            has_steps = bool(
                figures.steps or scene.job.optimizers or not scene.bytes_in(stacks.WEIGHTS)
            )
            self._latest = (key, finding, facts, has_steps)
            self._allowance.spend(began)
        else:
            finding = by_steps if is_probe else verdicts.unexamined(by_steps, _TOO_MANY_ERRORS)
            facts, has_steps = [], True

        lines = refusals.lines(figures, finding, facts, has_steps, self._has_fit)
        verdict = core.verdict_numbers()[finding.verdict]
        settle = core.library().tessalloc_settle_refusal
        core.check(settle(self._allocator, copy.device, figures.refusal, verdict))
        core.remark(self._allocator, copy.device, "\n".join(["error", *lines]))
        return refusals.rewritten(text, figures, lines)
