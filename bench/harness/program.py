"""What a job does to the GPU, as a list of instructions that bench/native/player.cpp plays."""

import contextlib
from array import array
from collections.abc import Collection, Iterator
from enum import IntEnum, auto
from typing import NamedTuple

STREAMS = 32


class Kind(IntEnum):
    """Each is followed by two numbers. Those that are not named here are 0."""

    ALLOCATE = 0  # slot, bytes
    FREE = auto()  # slot
    LAUNCH = auto()  # bytes moved, floating-point operations
    UPLOAD = auto()  # slot, bytes
    USE_STREAM = auto()  # stream; 0 is the default one
    WAIT_STREAM = auto()  # the stream that the current one waits for
    RECORD_STREAM = auto()  # slot, stream
    WAIT_FOR_STREAM = auto()  # the host waits for the current one
    WAIT_FOR_DEVICE = auto()
    EMPTY_CACHE = auto()
    CREATE_POOL = auto()  # pool
    ENTER_POOL = auto()  # pool
    LEAVE_POOL = auto()  # pool
    DROP_POOL = auto()  # pool
    BEGIN_CAPTURE = auto()  # pool, graph
    END_CAPTURE = auto()  # pool, graph
    REPLAY = auto()  # graph
    END_STEP = auto()
    END_EPOCH = auto()
    END_WARM_UP = auto()


class Tensor(NamedTuple):
    slot: int | None  # None for one that is left out
    size: int


class Program:
    """Tensors whose name is in `without` are not allocated, but their operators still run."""

    def __init__(self, without: Collection[str] = ()) -> None:
        self.words = array("Q")
        self.names: list[str] = []  # one for each allocation
        self.live = self.peak_live = 0
        self.stream = 0
        self._without = without
        self._slots = self._handles = 0
        self._spare_slots: list[int] = []

    def add(self, kind: Kind, first: int = 0, second: int = 0) -> None:
        self.words.extend((kind, first, second))

    def instructions(self) -> Iterator[tuple[int, int, int]]:
        words = iter(self.words)
        return zip(words, words, words, strict=True)

    def sizes_by_name(self) -> dict[str, list[int]]:
        sizes = (size for kind, _, size in self.instructions() if kind == Kind.ALLOCATE)
        found: dict[str, list[int]] = {}
        for name, size in zip(self.names, sizes, strict=True):
            found.setdefault(name, []).append(size)
        return found

    def empty(self, name: str, size: float) -> Tensor:
        size = int(size) or 1
        if name in self._without:
            return Tensor(None, size)
        if not self._spare_slots:
            self._spare_slots.append(self._slots)
            self._slots += 1
        slot = self._spare_slots.pop()
        self.add(Kind.ALLOCATE, slot, size)
        self.live += size
        self.peak_live = max(self.peak_live, self.live)
        self.names.append(name)
        return Tensor(slot, size)

    def launch(self, moved: float, flops: float = 0) -> None:
        self.add(Kind.LAUNCH, int(moved), int(flops))

    def result(self, name: str, size: float, reads: float = 0, flops: float = 0) -> Tensor:
        """An operator's. It reads as much as it writes, unless `reads` says otherwise."""
        tensor = self.empty(name, size)
        self.launch(size + (reads or size), flops)
        return tensor

    def free(self, *tensors: Tensor) -> None:
        for slot, size in tensors:
            if slot is not None:
                self.add(Kind.FREE, slot)
                self._spare_slots.append(slot)
                self.live -= size

    def upload(self, name: str, size: float) -> Tensor:
        tensor = self.empty(name, size)
        self._add_for(tensor, Kind.UPLOAD, tensor.size)
        return tensor

    def record_stream(self, tensor: Tensor, stream: int) -> None:
        self._add_for(tensor, Kind.RECORD_STREAM, stream)

    def use_stream(self, stream: int) -> None:
        if stream != self.stream:
            self.stream = stream
            self.add(Kind.USE_STREAM, stream)

    @contextlib.contextmanager
    def on_stream(self, stream: int) -> Iterator[None]:
        outer = self.stream
        self.use_stream(stream)
        yield
        self.use_stream(outer)

    def new_handle(self) -> int:
        """For a pool or a graph."""
        self._handles += 1
        return self._handles

    def _add_for(self, tensor: Tensor, kind: Kind, second: int) -> None:
        if tensor.slot is not None:
            self.add(kind, tensor.slot, second)
