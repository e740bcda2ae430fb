"""Memory and host time of three Paddle loops on the simulated GPU, beside Paddle's allocators."""

import argparse
import importlib.metadata
import math
import sys

from paddle_peers import DEFAULT, MIB, PEERS, TESSALLOC, measure
from peers import print_table

NAMES = ("segmentation", "sequences", "train_and_eval")
ROOMY_MIB = 81920
CAPACITIES = (1.02, 1.05, 1.1, 1.2, 1.5, 2)
BYSTANDERS = (0, 10000)


def memory_rows(name: str, seed: int) -> list[list[object]]:
    arguments = [name, "--seed", seed, "--pending"]
    roomy = {peer: measure(peer, arguments, ROOMY_MIB) for peer in PEERS}
    live = roomy[DEFAULT]["live"]

    def lowest_capacity(peer: str) -> object:
        for ratio in CAPACITIES:
            if measure(peer, arguments, math.floor(live * ratio / MIB))["fits"]:
                return ratio
        return f"over {CAPACITIES[-1]}"

    return [
        [name, live // MIB, peer, f"{run['reserved'] / live:.3f}", lowest_capacity(peer)]
        for peer, run in roomy.items()
    ]


def time_row(name: str, bystanders: int, options: argparse.Namespace) -> list[object]:
    """Runs take turns, and each step counts with its shortest time: noise only ever adds."""
    arguments = [name, "--seed", options.seed, "--bystanders", bystanders]
    runs = [
        {
            peer: measure(peer, arguments, ROOMY_MIB, options.settings)["step_seconds"]
            for peer in PEERS
        }
        for _ in range(options.repeats)
    ]
    seconds = {}
    for peer in PEERS:
        shortest = list(map(min, zip(*(run[peer] for run in runs), strict=True)))
        seconds[peer] = sum(shortest) / len(shortest)
    ratios = [sum(run[TESSALLOC]) / sum(run[DEFAULT]) for run in runs]
    return [
        *(name, bystanders, *(f"{1000 * seconds[peer]:.2f}" for peer in PEERS)),
        f"{seconds[TESSALLOC] / seconds[DEFAULT]:.2f}",
        f"{min(ratios):.2f} to {max(ratios):.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=("memory", "time"))
    parser.add_argument("--workloads", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--repeats", type=int, choices=range(1, 100), default=3, metavar="N")
    parser.add_argument("--settings", default="", help="TESSALLOC_CONF for the timed runs")
    options = parser.parse_args()
    version = importlib.metadata.version("paddlepaddle-gpu")
    print(f"Paddle {version} on the simulated GPU (real allocation, no arithmetic)\n")
    rows = []
    for name in options.workloads:
        print(f"measuring {name}", file=sys.stderr, flush=True)
        if options.suite == "memory":
            rows += memory_rows(name, options.seed)
        else:
            rows += [time_row(name, count, options) for count in BYSTANDERS]
    if options.suite == "memory":
        print_table(["loop", "live MiB", "allocator", "reserved, roomy", "first fits at"], rows)
    else:
        times = (f"{peer} ms" for peer in PEERS)
        print_table(["loop", "further tensors", *times, "ratio", "of single runs"], rows)


if __name__ == "__main__":
    main()
