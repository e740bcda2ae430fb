"""The time of a cached allocation and its free, from bench/native/latency.cpp. Peers take turns."""

import json
import statistics
import subprocess
from argparse import Namespace
from collections import defaultdict

from bench.harness import machine, trace_set
from bench.harness.figures import Figures, print_table, progress, spread
from simgpu.peers import DEFAULT, RMM, TESSALLOC


def _run(peer: str, *traces: object) -> list[Figures]:
    flags = ("--benchmark_format=json", "--benchmark_min_time=0.05")
    if peer == RMM:  # its free list is linear, and 100,000 live blocks would take minutes
        flags += ("--benchmark_filter=-live:100000",)
    command = [machine.latency_program(), peer, *map(str, traces), *flags]
    runs = json.loads(subprocess.check_output(command, env=machine.variables(peer)))["benchmarks"]
    return [run for run in runs if not run.get("error_occurred")]


def _case(run: Figures) -> str:
    numbers = dict(part.split(":") for part in run["name"].split("/") if ":" in part)
    if size := int(numbers["bytes"]):
        return f"{size:,} bytes"
    for key, plain, unit in (("threads", 1, ""), ("streams", 1, ""), ("live", 1000, " blocks")):
        if (number := int(numbers[key])) != plain:
            return f"mixed, {number:,} {key}{unit}"
    return "mixed"


def measure(options: Namespace) -> Figures:
    pairs: Figures = defaultdict(lambda: defaultdict(list))
    traces: Figures = defaultdict(lambda: defaultdict(list))
    recording = []
    with machine.saved(trace_set.recorded()) as paths:
        for repeat in range(options.repeats):
            progress(f"latency: round {repeat + 1} of {options.repeats}")
            for name, path in paths.items():
                for peer in machine.native_peers():
                    (run,) = _run(peer, path)
                    traces[name][peer].append(run["real_time"] / run["requests"])
            for peer in machine.native_peers():
                for run in _run(peer):
                    if "ratio" in run:
                        recording.append(run["ratio"])
                    else:
                        figures = {
                            "mean": run["real_time"],
                            "p99": run["p99"],
                            "p99.9": run["p99.9"],
                        }
                        pairs[_case(run)][peer].append(figures)
    ours, stock = (
        sum(statistics.median(by_peer[peer]) for by_peer in traces.values())
        for peer in (TESSALLOC, DEFAULT)
    )
    return {
        "ratio_to_torch": ours / stock,
        "traces": traces,
        "pairs": pairs,
        "recording": recording,
    }


def show(results: Figures) -> None:
    def tails(runs: list[Figures] | None) -> str:
        if not runs:
            return "too slow"
        return " / ".join(f"{statistics.median(run[key] for run in runs):,.0f}" for key in runs[0])

    names = list(next(iter(results["traces"].values())))
    rows = (
        [name, *(spread(each, ",.0f") for each in by_peer.values())]
        for name, by_peer in results["traces"].items()
    )
    print_table(["ns a pair, warm trace", *names], rows)
    print(f"`ratio_to_torch` is {results['ratio_to_torch']:.2f}.", end=" ")
    print(f"With `--record`, a pair takes {statistics.median(results['recording']):.2f} as long.\n")
    rows = ([case, *(tails(each.get(n)) for n in names)] for case, each in results["pairs"].items())
    print_table(["ns: mean / p99 / p99.9", *names], rows)
