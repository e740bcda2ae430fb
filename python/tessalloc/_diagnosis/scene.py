"""A device's live blocks at one moment, and all that is found out about them."""

import ctypes
import functools
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field

from tessalloc._diagnosis.keepers import Keeper
from tessalloc._diagnosis.stacks import POOLS, REST, Stack, Stacks
from tessalloc._native import core, structs

_BLOCK = struct.Struct("7Q")


@dataclass(eq=False, slots=True)
class Block:
    """The first fields are those of tessalloc_live_block."""

    address: int
    size: int
    number: int
    stack: Stack | None
    step: int
    level: int
    flags: int
    weight: int = 0  # the bytes that it stands for at its line
    role: str = REST
    keeper: Keeper | None = None
    depth: int = 0  # of its autograd node, among those that save tensors; 0 if none saves it
    is_gone: bool = False  # it has been freed since the refusal


@dataclass
class Job:
    """What the framework's objects say of the job."""

    framework: str = "torch"
    module_names: dict[int, str] = field(default_factory=dict)  # by id
    optimizers: int = 0
    is_evaluating: bool = False  # the running module is in evaluation mode
    batch: int | None = None  # of the running module's input
    full_state: int = 0  # weights, gradients and optimizer state, once all exist
    reuses_weights: bool = False  # the live graphs use each parameter many times

    @property
    def is_torchs(self) -> bool:
        """Offloading and `tessalloc fit` are for PyTorch only."""
        return self.framework == "torch"

    @property
    def trains(self) -> bool:
        return self.optimizers > 0 and not self.is_evaluating


class Copy:
    """What the core says, unread. This is all that an error costs until it is shown."""

    def __init__(self, allocator: ctypes.c_void_p, subject: int | str) -> None:
        """Of a device now, or of the refusal that an error's text tells of."""
        self.allocator, self.figures, room = allocator, structs.Situation(), 0
        if isinstance(subject, int):
            read = functools.partial(core.library().tessalloc_get_situation, allocator, subject)
        else:
            text = subject.encode(errors="replace")
            read = functools.partial(core.library().tessalloc_find_refusal, allocator, text)
        while True:
            self._blocks = ctypes.create_string_buffer(room * _BLOCK.size)
            core.check(read(ctypes.byref(self.figures), self._blocks, room))
            if self.figures.blocks <= room:
                break
            room = self.figures.blocks + 64
        self.device: int = subject if isinstance(subject, int) else self.figures.device

    def rows(self) -> Iterable[tuple[int, ...]]:
        return _BLOCK.iter_unpack(self._blocks.raw[: self.figures.blocks * _BLOCK.size])

    def text(self, number: int) -> str:
        out = ctypes.c_char_p()
        library = core.library()
        core.check(
            library.tessalloc_get_text(self.allocator, self.device, number, ctypes.byref(out))
        )
        return (out.value or b"").decode(errors="replace")


class Scene:
    def __init__(self, copy: Copy) -> None:
        stacks = Stacks(copy.text)

        def block(address: int, size: int, number: int, stack: int, *rest: int) -> Block:
            step, level, flags = rest
            role = POOLS if flags & structs.IN_POOL else REST
            return Block(address, size, number, stacks.get(stack), step, level, flags, role=role)

        self._copy = copy
        self.device, self.figures, self.job = copy.device, copy.figures, Job()
        self.is_unexplained = False  # the search ended before it had found who keeps much of it
        self.blocks = sorted((block(*row) for row in copy.rows()), key=lambda each: each.number)
        self.request = block(*_BLOCK.unpack(bytes(copy.figures.request)))
        self.available: int = self.figures.available_bytes
        # A pool's idle memory serves nobody else, so it counts.
        self.idle_in_pools: int = max(0, self.figures.pool_bytes - self.bytes_in(POOLS))
        self.need: int = self.figures.live_bytes + self.idle_in_pools + self.request.size
        # The core's figure has what is offloaded too.
        self.need = max(self.need, self.request.level + self.figures.pool_bytes + self.request.size)
        self._weigh()

    def _weigh(self) -> None:
        """Shares out the bytes that have no stack. See Note [Sampled stacks]."""
        noted = [block for block in self.blocks if block.stack]
        unnoted, measure = self.figures.live_bytes - total(noted), self.figures.sample_bytes
        others = {
            block: measure * (structs.COARSENESS if block.flags & structs.COARSE else 1)
            - block.size
            for block in noted
            if block.flags & structs.SAMPLED
        }
        scale = min(unnoted / max(sum(others.values()), 1), 2)
        for block in noted:
            block.weight = block.size + int(scale * others.get(block, 0))

    def still_live(self) -> dict[int, Block]:
        """By address. It marks the others as gone."""
        now = {row[2] for row in Copy(self._copy.allocator, self.device).rows()}
        for block in self.blocks:
            block.is_gone = block.number not in now
        return {block.address: block for block in self.blocks if not block.is_gone}

    def bytes_in(self, *roles: str) -> int:
        return total(block for block in self.blocks if block.role in roles)


def total(blocks: Iterable[Block]) -> int:
    return sum(block.size for block in blocks)


def weight(blocks: Iterable[Block]) -> int:
    return sum(block.weight for block in blocks)
