"""Builds and runs latency.cpp, on a GPU if there is one, and prints the medians side by side."""

import json
import os
import subprocess
from collections import defaultdict

import torch

import simgpu
from peers import DEFAULT, PEERS, TESSALLOC, print_table


def main() -> None:
    folder = simgpu.build_target("latency", "TESSALLOC_BUILD_BENCH", torch.__version__)
    gpu = simgpu.real_gpu_name()
    flags = ("--benchmark_format=json", "--benchmark_repetitions=7", "--benchmark_min_time=0.1")
    output = subprocess.check_output(
        [folder / "bench/latency", *flags], env=os.environ | ({} if gpu else simgpu.environment())
    )

    medians: dict[tuple[int, int], dict[str, float]] = defaultdict(dict)
    for run in json.loads(output)["benchmarks"]:
        if run.get("aggregate_name") == "median" and run["run_name"] == "recording":
            recording = run["ratio"]
        elif run.get("aggregate_name") == "median":
            peer, *arguments = run["run_name"].split("/")
            size, live = (int(argument.partition(":")[2]) for argument in arguments)
            medians[live, size][peer] = run["cpu_time"]

    print(f"{gpu or 'Simulated GPU'}, torch {torch.__version__}. Nanoseconds for one pair.\n")
    print_table(
        ["live blocks", "bytes", *PEERS, "ratio to default"],
        (
            [f"{live:,}", f"{size:,}" if size else "mixed"]
            + [f"{times[peer]:.0f}" for peer in PEERS]
            + [f"{times[TESSALLOC] / times[DEFAULT]:.2f}"]
            for (live, size), times in medians.items()
        ),
    )
    print(f"With --record, a pair takes {recording:.3f} times as long.")


if __name__ == "__main__":
    main()
