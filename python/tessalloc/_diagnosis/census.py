"""Gives each live block its role and its keeper. Each framework says what its objects are."""

import gc
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from itertools import groupby
from types import CodeType, FrameType
from typing import Any, ClassVar

from tessalloc._diagnosis import keepers, roots, stacks, unreached
from tessalloc._diagnosis.effort import Deadline, Effort
from tessalloc._diagnosis.graphs import Graphs
from tessalloc._diagnosis.interpreter import variables
from tessalloc._diagnosis.keepers import Keeper
from tessalloc._diagnosis.references import Walk, attributes
from tessalloc._diagnosis.scene import Block, Scene, total
from tessalloc._native import structs

_HAVE_A_ROLE = structs.EXPORTED | structs.IN_POOL  # even without a keeper


class Census(ABC):
    """It holds the job's tensors, so it must be in no reference cycle."""

    KINDS: ClassVar[tuple[type, type, type]]  # tensors, modules and optimizers
    MODULE_CALL: ClassVar[CodeType]
    SUBMODULES: ClassVar[str]  # the attribute of a module that holds them by name
    UNTRACKED_DEPTH: ClassVar[int] = 0  # how far a tensor may lie from what the collector tracks
    _graphs: Graphs

    def __init__(
        self, scene: Scene, effort: Effort, is_followed: Callable[[object], bool] = gc.is_tracked
    ) -> None:
        self._scene, self._live, self._effort = scene, scene.still_live(), effort
        self._deadline, kinds = Deadline(effort.seconds), self.KINDS
        self._walk = Walk(
            lambda kind: issubclass(kind, kinds), self._deadline, effort.objects, is_followed
        )
        self._is_cut_short = False
        self._modules: list[Any] = []
        self._optimizers: list[Any] = []

    @abstractmethod
    def _blocks_of(self, value: object) -> list[Block]:
        """Of a tensor, or of those in a small container."""

    @abstractmethod
    def _take_tensors(self, tensors: list[Any]) -> None:
        """Gives their blocks a keeper, and then the blocks of their graphs."""

    @abstractmethod
    def _take_optimizer(self, optimizer: Any) -> dict[Block, int]:
        """Returns how many more copies there will be of each parameter that it trains."""

    def _assign(self, value: object, role: str) -> None:
        for block in self._blocks_of(value):
            if block.role == stacks.REST:
                block.role = role

    def _take(self, found: Iterable[Any]) -> None:
        _, module, optimizer = self.KINDS
        tensors = []
        for each in found:
            if issubclass(type(each), module):
                self._modules.append(each)
            elif issubclass(type(each), optimizer):
                self._optimizers.append(each)
            else:
                tensors.append(each)
        self._take_tensors(tensors)

    def _share_left(self, but_flags: int = 0) -> float:
        blocks = (block for block in self._live.values() if not block.flags & but_flags)
        left = total(block for block in blocks if not block.keeper)
        return left / max(int(self._scene.figures.live_bytes), 1)

    def _is_much_left(self) -> bool:
        return self._share_left() > 1 / 20 and not self._walk.has_run_out

    def search(self, error: BaseException | None, handled: BaseException | None) -> None:
        """`handled` is the exception whose `except` block was running.

        The order decides who is blamed. An old traceback comes after all that is still in use,
        so it gets only what nothing else keeps.
        """
        walk, frames = self._walk, roots.running_frames(error)
        users, libraries, outputs = roots.of_modules(frames)
        own_locals, other_locals, in_forward = roots.of_frames(frames, self.MODULE_CALL)
        walk.pass_over([error, *frames, *(frame.f_globals for frame in frames)])
        self._read_call(frames)
        self._take(walk.from_roots(users + own_locals))
        # A library's outer function has a more telling name for a tensor than its helpers have.
        for _, group in groupby(other_locals, key=lambda root: root[0].scope):
            self._take(walk.from_roots(group))
        self._take(walk.from_roots(in_forward))
        handler = [(Keeper("", "", keepers.HANDLER), handled)]
        for search in (
            lambda: walk.resume("long", share=1 / 4),
            lambda: walk.from_roots(libraries),
            lambda: walk.from_roots(handler, "error"),
            lambda: walk.from_roots(roots.of_last_error(), "error"),
            lambda: walk.from_roots(outputs),
            lambda: walk.resume("error"),
            lambda: walk.resume("long"),
        ):
            if self._is_much_left():
                self._take(search())  # type: ignore[no-untyped-call]
        seconds = self._deadline.seconds_left()
        has_time = unreached.is_within(seconds, self._effort.objects, self.UNTRACKED_DEPTH)
        is_whole = has_time and not walk.has_gaps
        if is_whole and (self._is_much_left() or (error and not error.__traceback__)):
            self._search_the_unreached()
        self._is_cut_short = not is_whole or self._deadline.is_late()

    def _search_the_unreached(self) -> None:
        walk = self._walk
        everything = unreached.instances((*self.KINDS, FrameType), self.UNTRACKED_DEPTH)
        # The frames of an error that is still being raised are held only by the interpreter.
        frames = [
            each for each in everything if type(each) is FrameType and not walk.has_seen(each)
        ]
        self._read_call(frames)
        for group in roots.of_frames(frames, self.MODULE_CALL):
            self._take(walk.from_roots(group))
        unseen = Keeper("", "", keepers.UNSEEN)
        self._take(
            walk.from_roots((unseen, each) for each in everything if type(each) is not FrameType)
        )
        everything.clear()
        frames.clear()

    def _read_call(self, frames: list[FrameType]) -> None:
        job = self._scene.job
        calls = [frame for frame in frames if frame.f_code is self.MODULE_CALL]
        outermost = min(calls, key=roots.depth, default=None)
        if outermost and job.batch is None and (found := variables(outermost)):
            module, *arguments = found.values()
            job.is_evaluating = attributes(module).get("training") is False
            # A detector takes a list of images, whose first dimension is no batch.
            shape: list[int] = next(
                (each.shape for each in self._direct_tensors(arguments[:2])), []
            )
            job.batch = shape[0] if len(shape) > 1 else None

    def _direct_tensors(self, arguments: list[Any]) -> list[Any]:
        if list(map(type, arguments)) != [tuple, dict]:
            return []
        positional, named = arguments
        return [each for each in (*positional, *named.values()) if type(each) is self.KINDS[0]]

    def finish(self) -> None:
        job = self._scene.job
        for module in self._modules:
            self._assign(attributes(module).get("_buffers"), stacks.WEIGHTS)
        planned: dict[Block, int] = {}
        for optimizer in self._optimizers:
            planned |= self._take_optimizer(optimizer)
        for block in self._scene.blocks:
            if block.role == stacks.REST:
                block.role = _role_by_origin(block, self._scene, self._is_cut_short)
        self._graphs.finish(self._scene.blocks)
        self._scene.is_unexplained = self._is_cut_short and self._share_left(_HAVE_A_ROLE) > 1 / 5
        job.optimizers, job.reuses_weights = len(self._optimizers), self._graphs.reuse_weights()
        job.full_state = self._scene.bytes_in(stacks.WEIGHTS)
        job.full_state += sum(block.size * copies for block, copies in planned.items())
        job.module_names = self._module_names()

    def _module_names(self) -> dict[int, str]:
        """Layers that differ only in a number get one name, as in `GPT.blocks.*.mlp (Linear)`."""
        children = {id(each): attributes(each).get(self.SUBMODULES) or {} for each in self._modules}
        owned = {id(child) for members in children.values() for child in list(members.values())}
        waiting = [(each, "") for each in self._modules if id(each) not in owned]
        names: dict[int, str] = {}
        while waiting:
            module, path = waiting.pop()
            kind = type(module).__name__
            if id(module) not in names:
                names[id(module)] = f"{path} ({kind})" if path else kind
                for name, child in list(children.get(id(module), {}).items()):
                    waiting.append((child, f"{path or kind}.{re.sub(r'^[0-9]+$', '*', name)}"))
        return names


def _activity(block: Block) -> str:
    return block.stack.activity if block.stack else stacks.OTHER


def _role_by_origin(block: Block, scene: Scene, is_search_cut_short: bool) -> str:
    """For what no object explains. Lightning, for one, moves its model away after an error."""
    if block.flags & structs.EXPORTED and not block.keeper:
        return stacks.SHARED
    if _activity(block) == stacks.BUILDING:
        return stacks.WEIGHTS
    if not block.is_gone:
        was_missed = is_search_cut_short and _activity(block) == stacks.STEPPING
        return stacks.OPTIMIZER if was_missed else stacks.REST
    if _activity(block) == stacks.BACKWARD != _activity(scene.request):
        return stacks.GRADIENTS
    return stacks.OPTIMIZER if _activity(block) == stacks.STEPPING else stacks.TEMPORARIES
