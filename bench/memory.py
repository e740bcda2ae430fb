"""Measures the three allocators side by side on the simulated GPU, which counts for them."""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import peers
import simgpu
from peers import DEFAULT, EXPANDABLE, PEERS, TESSALLOC, print_table
from workloads import WORKLOADS

ROOMY_MIB = 140 << 10
WARM_UP_STEPS = 2
Figures = dict[str, Any]
Results = dict[str, dict[tuple[str, str], Figures]]


def measure(workload: str, seed: int) -> dict[tuple[str, str], Figures]:
    """Figures by condition and peer."""

    def run(peer: str, mib: int, *flags: str) -> Figures:
        arguments = (peers.MEASURE, workload, "--seed", seed, *flags)
        return peers.report(peer, arguments, simgpu.environment(mib=mib))

    results = {("roomy", peer): run(peer, ROOMY_MIB) for peer in PEERS}
    live = results["roomy", DEFAULT]["live"]
    for ratio in ("1.02", "1.03"):
        results |= {(ratio, peer): run(peer, int(float(ratio) * live) >> 20) for peer in PEERS}
    for peer in (EXPANDABLE, TESSALLOC):
        results["pending", peer] = run(peer, ROOMY_MIB, "--pending")
        results["pending 1.03", peer] = run(peer, int(1.03 * live) >> 20, "--pending")
    device = simgpu.environment(mib=int(0.9 * live) >> 20) | {"TESSALLOC_CONF": "spill:8GiB"}
    results["0.90", TESSALLOC] = peers.report(
        TESSALLOC, (peers.MEASURE, workload, "--seed", seed), device
    )
    print(f"measured {workload}", file=sys.stderr, flush=True)
    return results


def print_condition(title: str, results: Results, columns: list[tuple[str, str]]) -> None:
    """Each cell lists the peers that ran under its condition."""

    def cell(figures: dict[tuple[str, str], Figures], condition: str, key: str, peer: str) -> str:
        run = figures[condition, peer]
        if not run["fits"]:
            return "OOM"
        if key in ("reserved", "spilled"):
            return f"{run[key] / figures['roomy', DEFAULT]['live']:.3f}"
        return "yes" if key == "fits" else f"{run[key] >> 20 if key == 'unmapped' else run[key]:,}"

    def row(name: str) -> list[str]:
        figures = results[name]
        return [name] + [
            " / ".join(cell(figures, where, key, p) for p in PEERS if (where, p) in figures)
            for where, key in columns
        ]

    print(title, end="\n\n")
    print_table(["workload", *(f"{where}: {key}" for where, key in columns)], map(row, results))


def print_totals(results: Results) -> None:
    def row(peer: str) -> list[object]:
        runs = [figures["1.03", peer] for figures in results.values()]
        totals = {key: sum(run[key] for run in runs) for key in ("flushes", "unmapped", "calls")}
        failed = sum(not run["fits"] for run in runs)
        unmapped = f"{totals['unmapped'] / 2**30:.1f}"
        return [peer, failed, totals["flushes"], unmapped, f"{totals['calls']:,}"]

    print("All workloads at 1.03; a run that fails counts up to its OOM\n")
    print_table(["", "OOMs", "flushes", "GiB unmapped", "driver memory calls"], map(row, PEERS))
    if fixed_shapes := results.get("classifier"):
        for peer in PEERS:
            calls = fixed_shapes["roomy", peer]["calls_by_step"]
            late = calls[-1] - calls[WARM_UP_STEPS - 1]
            print(f"classifier, driver memory calls after step {WARM_UP_STEPS}: {peer} {late}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    simgpu.build()
    with ThreadPoolExecutor(options.jobs) as pool:
        measured = pool.map(lambda name: measure(name, options.seed), options.workloads)
        results = dict(zip(options.workloads, measured, strict=True))

    print("Simulated GPU. Ratios are to the peak of live bytes; unmapped is in MiB.\n")
    idle = [("roomy", "reserved"), ("1.02", "fits"), ("1.03", "unmapped"), ("1.03", "calls")]
    print_condition(f"Idle streams: {' / '.join(PEERS)}", results, idle)
    pending = [("pending", "reserved"), ("pending", "host_waits"), ("pending 1.03", "host_waits")]
    print_condition(f"One step pending: {EXPANDABLE} / {TESSALLOC}", results, pending)
    spill = [("0.90", key) for key in ("spilled", "steps_left_spilled", "calls")]
    print_condition(f"With spill: {TESSALLOC}", results, spill)
    print_totals(results)


if __name__ == "__main__":
    main()
