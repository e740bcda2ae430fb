"""Pins variable-size batches as a loader does, under PyTorch's pinned allocator and under ours."""

import json
import statistics
import time
from argparse import Namespace
from collections import deque
from collections.abc import Callable
from random import Random
from typing import Any

from bench.harness import machine
from bench.harness.figures import Figures, print_table, progress
from simgpu import peers
from simgpu.peers import DEFAULT, TESSALLOC

MIB = 1 << 20
EPOCHS, BATCHES, UNDER_WAY, SEEDS = 6, 200, 5, 10
SIZES: dict[str, Callable[[Random], list[float]]] = {
    "uniform": lambda draw: [draw.uniform(4, 32)],
    "log-normal": lambda draw: [draw.lognormvariate(2.3, 0.5)],
    "image, mask, labels": lambda draw: [size := draw.uniform(4, 32), size / 3, 0.01],
}


def run_job(batches: list[list[float]], survivors: int, draw: Random) -> dict[str, float]:
    import torch

    import tessalloc

    def figure(name: str) -> int:
        return int(torch.cuda.host_memory_stats()[name])

    torch._C._host_emptyCache()
    torch.cuda.reset_peak_host_memory_stats()
    under_way: deque[list[Any]] = deque()
    live_peak = warm_calls = 0
    started = time.perf_counter()
    for epoch in range(EPOCHS):
        calls_before = figure("num_host_alloc") + figure("num_host_free")
        for sizes in draw.sample(batches, len(batches)):
            if len(under_way) == UNDER_WAY:
                under_way.popleft()
            under_way.append(
                [torch.empty(int(size * MIB), dtype=torch.uint8, pin_memory=True) for size in sizes]
            )
            live_peak = max(live_peak, sum(each.nbytes for batch in under_way for each in batch))
        while len(under_way) > survivors:
            under_way.popleft()
        if epoch:
            warm_calls += figure("num_host_alloc") + figure("num_host_free") - calls_before
        tessalloc.epoch_end()
    return {
        "held at the end": figure("allocated_bytes.current") / live_peak,
        "most held": figure("allocated_bytes.peak") / live_peak,
        "calls in a warm epoch": warm_calls / (EPOCHS - 1),
        "seconds": time.perf_counter() - started,
    }


def measure_here() -> dict[str, dict[str, float]]:
    import torch

    torch.cuda.init()
    means = {}
    for name, sizes in SIZES.items():
        for survivors in (0, 1):
            draws = map(Random, range(SEEDS))
            runs = [run_job([sizes(d) for _ in range(BATCHES)], survivors, d) for d in draws]
            label = name + "; the last batch outlives the epoch" * survivors
            means[label] = {key: statistics.mean(run[key] for run in runs) for key in runs[0]}
    return means


def measure(_options: Namespace) -> Figures:
    progress("pinned")
    return {p: peers.report(p, [__file__], machine.environment()) for p in (DEFAULT, TESSALLOC)}


def show(results: Figures) -> None:
    stock, ours = results[DEFAULT], results[TESSALLOC]
    keys = [key for key in next(iter(ours.values())) if machine.gpu() or key != "seconds"]
    rows = ([name, *(f"{stock[name][k]:.2f} / {ours[name][k]:.2f}" for k in keys)] for name in ours)
    print_table([f"{DEFAULT} / {TESSALLOC}", *keys], rows)


if __name__ == "__main__":
    print(json.dumps(measure_here()))
