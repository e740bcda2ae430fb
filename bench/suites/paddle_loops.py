"""Memory and host time of three Paddle loops on the simulated GPU, beside Paddle's allocators."""

import argparse
import importlib.metadata
import json
import math
import statistics

from bench.harness.figures import Figures, capacity_cell, print_table, progress, safe_ratio, spread
from bench.workloads import MEASURE_PADDLE
from simgpu.paddle_peers import DEFAULT, MIB, PEERS, TESSALLOC, report

NAMES = ("segmentation", "sequences", "train_and_eval")
ROOMY_MIB = 81920
RATIOS = (2, 1.5, 1.2, 1.1, 1.05, 1.02)
BYSTANDERS = (0, 10000)
WITH_MALLOC = "Tessalloc, jemalloc:all"


def label() -> str:
    return f"Simulated GPU, Paddle {importlib.metadata.version('paddlepaddle-gpu')}"


def measure_memory(name: str, options: argparse.Namespace) -> Figures:
    arguments = [MEASURE_PADDLE, name, "--seed", options.seed, "--pending"]
    roomy = {peer: report(peer, arguments, ROOMY_MIB) for peer in PEERS}
    live = roomy[DEFAULT]["live"]

    def safe(peer: str) -> float | None:
        return safe_ratio(
            RATIOS, lambda ratio: report(peer, arguments, math.floor(live * ratio / MIB))["fits"]
        )

    return {p: {"safe": safe(p), "reserved": run["reserved"] / live} for p, run in roomy.items()}


def show_memory(results: Figures) -> None:
    rows = (
        [name, *(capacity_cell(RATIOS, each) for each in by_peer.values())]
        for name, by_peer in results.items()
    )
    print_table(["safe capacity (reserved, roomy)", *PEERS], rows)


def measure_time(name: str, options: argparse.Namespace) -> Figures:
    """The mean seconds of a step in each repeat. The peers take turns."""
    contenders = {peer: (peer, options.settings) for peer in PEERS}
    contenders[WITH_MALLOC] = (TESSALLOC, f"{options.settings},jemalloc:all")
    times: Figures = {}
    for bystanders in BYSTANDERS * options.repeats:
        arguments = [MEASURE_PADDLE, name, "--seed", options.seed, "--bystanders", bystanders]
        for title, (peer, settings) in contenders.items():
            steps = report(peer, arguments, ROOMY_MIB, settings)["step_seconds"]
            times.setdefault(bystanders, {}).setdefault(title, []).append(statistics.mean(steps))
    return times


def show_time(results: Figures) -> None:
    def cell(times: list[float]) -> str:
        return spread([1e3 * each for each in times], ".1f")

    rows = (
        [name, f"{int(bystanders):,}", *map(cell, by_peer.values())]
        for name, cases in results.items()
        for bystanders, by_peer in cases.items()
    )
    print_table(["host ms a step", "further tensors", *PEERS, WITH_MALLOC], rows)


PARTS = {"memory": (measure_memory, show_memory), "time": (measure_time, show_time)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=PARTS)
    parser.add_argument("--json", action="store_true", help="print every figure, as JSON")
    parser.add_argument("--workloads", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--repeats", type=int, choices=range(1, 100), default=3, metavar="N")
    parser.add_argument("--settings", default="", help="TESSALLOC_CONF for the timed runs")
    options = parser.parse_args()
    measure_one, show = PARTS[options.suite]
    results = {}
    for name in options.workloads:
        progress(f"paddle: {options.suite} of {name}")
        results[name] = measure_one(name, options)
    if options.json:
        print(json.dumps({"measured_on": label(), options.suite: results}))
    else:
        print(f"*{label()}*\n")
        show(results)


if __name__ == "__main__":
    main()
