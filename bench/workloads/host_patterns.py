"""Host-memory workloads shaped like public reports, under whichever malloc is preloaded.

Usage: host_workloads.py NAME [--shared]
Prints, as JSON, the seconds taken and the process tree's anonymous and shared PSS, at its peak and
at the end. With --shared, the metadata workloads keep their records in a tessalloc.SharedList.
"""

import json
import multiprocessing
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

Sample = Callable[[], None]


class Photos(Dataset):
    def __len__(self) -> int:
        return 300

    def __getitem__(self, index: int) -> Any:
        rng = random.Random(index)
        image = Image.new("RGB", (rng.randrange(600, 2400), rng.randrange(600, 2400)))
        image = image.resize((rng.randrange(480, 1334), rng.randrange(480, 1334)), Image.NEAREST)
        pixels = (np.asarray(image, dtype=np.float32) - 114) / 58
        return torch.from_numpy(pixels[:448, :448].copy())


def augment(sample: Sample) -> None:
    """Loader workers resize images of varying size."""
    loader = DataLoader(Photos(), 4, shuffle=True, num_workers=2, persistent_workers=True)
    for _ in range(2):
        for _batch in loader:
            pass
    sample()


def evaluate(sample: Sample) -> None:
    """Large temporaries of varying size, with one small result kept from each."""
    rng, kept = random.Random(1), []
    for _ in range(600):
        scores = torch.ones(rng.randrange(200, 1200), 1000).softmax(1)
        kept.append(scores.amax(1))
    sample()


def threads(sample: Sample) -> None:
    """Decoding threads hand buffers to the main thread, which keeps a few small things."""
    kept = []

    def work(seed: int, out: list[Any]) -> None:
        rng = random.Random(seed)
        for _ in range(60):
            out.append(np.ones(rng.randrange(20_000, 800_000), np.float32))
            kept.append(np.ones(rng.randrange(200, 2000)))

    for epoch in range(6):
        out = []
        pool = [threading.Thread(target=work, args=(epoch * 8 + i, out)) for i in range(8)]
        for thread in pool:
            thread.start()
        for thread in pool:
            thread.join()
        del out
    time.sleep(3)
    sample()


def annotations() -> Iterator[dict[str, Any]]:
    rng = random.Random(1)
    for i in range(150_000):
        boxes = [[rng.random() for _ in range(4)] for _ in range(7)]
        yield {"file": f"{i:012}.jpg", "boxes": boxes}


class Annotations(Dataset):
    def __init__(self) -> None:
        container = __import__("tessalloc").SharedList if "--shared" in sys.argv else list
        self.records = container(annotations())

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Any:
        return sum(sum(box) for box in self.records[index]["boxes"])


def metadata(sample: Sample, start: str = "fork") -> None:
    """Every worker ends up with its own copy of a list of annotations. No malloc cures it."""
    loader = DataLoader(
        Annotations(),
        256,
        shuffle=True,
        num_workers=4,
        persistent_workers=True,
        multiprocessing_context=start,
    )
    for _ in range(4):
        for _batch in loader:
            pass
    sample()


def metadata_spawn(sample: Sample) -> None:
    metadata(sample, "spawn")


def pss_mib(pid: int) -> int:
    total = 0
    for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
        try:
            with Path(f"/proc/{process.pid}/smaps_rollup").open() as lines:
                total += sum(
                    int(line.split()[1])
                    for line in lines
                    if line.startswith(("Pss_Anon", "Pss_Shmem"))
                )
        except OSError:
            pass  # it has just ended
    return total >> 10


def job(name: str, results: Any) -> None:
    torch.set_num_threads(1)
    start, ends = time.perf_counter(), []
    globals()[name](
        lambda: ends.append((time.perf_counter() - start, pss_mib(psutil.Process().pid)))
    )
    results.put(ends[0])


if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    child = context.Process(target=job, args=(sys.argv[1], results))
    child.start()
    peak = 0
    while results.empty() and child.is_alive():
        peak = max(peak, pss_mib(child.pid))
        time.sleep(0.1)
    if results.empty():
        sys.exit("the workload failed")
    seconds, end = results.get()
    print(json.dumps({"seconds": seconds, "peak": max(peak, end), "end": end}))
