"""The traces that the benchmarks replay: seven recorded loops, and patterns made to hurt us."""

from collections.abc import Callable
from itertools import count
from pathlib import Path
from random import Random

from tessalloc.traces import replay
from tessalloc.traces.events import Recording

KIB, MIB = 1 << 10, 1 << 20
FOLDER = Path(__file__).parents[1] / "traces"
LIBRARIES = FOLDER / "libraries"


class Job:
    def __init__(self) -> None:
        self.recording, self.draw, self._numbers = Recording(), Random(1), count()

    def allocate(self, size: float, stream: int = 0) -> int:
        self.recording.allocate(block := next(self._numbers), int(size), stream)
        return block

    def free(self, blocks: list[int]) -> None:
        for block in blocks:
            self.recording.free(block)

    def step(self, sizes: list[float], stream: int = 0) -> None:
        """Activations: freed in the reverse order of their making."""
        self.free([self.allocate(size, stream) for size in sizes][::-1])
        self.recording.mark("step")

    def varied(self, blocks: int, largest: float) -> list[float]:
        return [self.draw.uniform(0.1, 1) * largest for _ in range(blocks)]


def ever_growing(job: Job) -> None:
    """A cache that is copied to a longer one at each step, among growing activations."""
    caches = [job.allocate(MIB) for _ in range(24)]
    for step in range(1, 150):
        for layer, old in enumerate(caches):
            caches[layer] = job.allocate((1 + step) * MIB * 1.01)
            job.free([old])
        job.step([step * MIB * 1.3] * 12)


def survivors(size: float, among: float, pairs: int) -> Callable[[Job], None]:
    def leave_one_on_every_page(job: Job) -> None:
        temporaries = []
        for _ in range(pairs):
            temporaries += [job.allocate(among) for _ in range(max(1, int(2 * MIB // among)))]
            job.allocate(size)
        job.free(temporaries)
        for _ in range(3):
            job.step([len(temporaries) * among / 16] * 16)

    return leave_one_on_every_page


def just_over_each_class(job: Job) -> None:
    edges = [2**power for power in range(15, 28)] + [10 * MIB, 20 * MIB]
    for edge in job.draw.sample(edges, len(edges)):
        job.step([edge + 1] * min(20_000, 4096 * MIB // edge))


def two_streams_trading(job: Job) -> None:
    for step in range(40):
        job.step(job.varied(60, 128 * MIB), step % 2)


def a_new_stream_each_step(job: Job) -> None:
    for step in range(60):
        job.step(job.varied(60, 128 * MIB) + job.varied(200, 256 * KIB), step)


HOSTILE = {
    "ever-growing sizes": ever_growing,
    "a 4 KiB survivor on every page": survivors(4 * KIB, 256 * KIB, 1500),
    "a 1.1 MiB survivor on every page": survivors(1.1 * MIB, 12 * MIB, 300),
    "just over each class": just_over_each_class,
    "two streams trading pages": two_streams_trading,
    "a new stream each step": a_new_stream_each_step,
}


def paths_in(folder: Path) -> dict[str, Path]:
    return {path.name.partition(".")[0]: path for path in sorted(folder.glob("*.trace.gz"))}


def recorded() -> dict[str, Recording]:
    return {name: replay.load(path) for name, path in paths_in(FOLDER).items()}


def hostile() -> dict[str, Recording]:
    jobs = {name: Job() for name in HOSTILE}
    for name, job in jobs.items():
        HOSTILE[name](job)
    return {name: job.recording for name, job in jobs.items()}
