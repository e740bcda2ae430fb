"""Measures the host workloads under each malloc, in turns, and prints medians and their spread."""

import ctypes.util
import os
import platform
import statistics
import sys
from argparse import Namespace
from typing import Any

from bench import workloads
from bench.harness.figures import Figures, print_table, progress, spread
from simgpu import peers
from simgpu.peers import DEFAULT, TESSALLOC

GLIBC = "glibc"
LIBRARIES = {"jemalloc": "jemalloc", "tcmalloc": "tcmalloc_minimal", "mimalloc": "mimalloc"}
# The figure of memory that each workload is about.
WORKLOADS = {
    "evaluate": "peak",
    "threads": "end",
    "augment": "end",
    "metadata": "peak",
    "metadata_spawn": "peak",
}
Runs = dict[str, list[dict[str, float]]]


def run(workload: str, peer: str) -> Any:
    arguments = [workloads.FOLDER / "host_patterns.py", workload]
    if peer == TESSALLOC:
        return peers.report(TESSALLOC, [*arguments, "--shared"], {})
    preload = ctypes.util.find_library(LIBRARIES[peer]) if peer in LIBRARIES else ""
    if preload is None:
        sys.exit(f"{peer} is not installed")
    return peers.report(DEFAULT, arguments, {"LD_PRELOAD": preload})


def measure_workload(workload: str, repeats: int) -> Runs:
    runs: Runs = {peer: [] for peer in (GLIBC, *LIBRARIES, TESSALLOC)}
    for repeat in range(repeats):
        progress(f"host: {workload}, round {repeat + 1} of {repeats}")
        for peer, done in runs.items():
            done.append(run(workload, peer))
    return runs


def row(workload: str, runs: Runs, figure: str) -> list[str]:
    values = {peer: [each[figure] for each in done] for peer, done in runs.items()}
    form, unit = (".1f", "time, s") if figure == "seconds" else (".0f", f"{figure}, MiB")
    cells = [spread(each, form) for each in values.values()]
    ratio = statistics.median(values[TESSALLOC]) / statistics.median(values[GLIBC])
    return [workload, unit, *cells, f"{ratio:.2f}"]


def measure_ranks() -> dict[str, float]:
    """What the records add to a job of 4 ranks with 3 workers each, in MiB."""
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
    job = (*torchrun, "--nproc-per-node=4", workloads.FOLDER / "ranks.py")
    bare, shared = (peers.report(TESSALLOC, (*job, kind), {}) for kind in ("none", "shared"))
    return {"cost": shared["mib"] - bare["mib"], "packed": shared["packed"]}


def label() -> str:
    import torch

    libc = " ".join(platform.libc_ver())
    return f"No GPU is used. {os.cpu_count()} cores, {libc}, torch {torch.__version__}"


def measure(options: Namespace) -> Figures:
    results = {name: measure_workload(name, options.repeats) for name in WORKLOADS}
    return results | {"ranks": measure_ranks(), "measured_on": label()}


def show(results: Figures) -> None:
    rows = [
        row(name, results[name], figure)
        for name, memory in WORKLOADS.items()
        for figure in (memory, "seconds")
    ]
    print_table(["workload", "figure", GLIBC, *LIBRARIES, TESSALLOC, "over glibc"], rows)
    cost, packed = results["ranks"]["cost"], results["ranks"]["packed"]
    print(f"4 ranks x 3 spawned workers: the records cost {cost} MiB, {cost / packed:.2f} copies.")
