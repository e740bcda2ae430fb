"""The seven training loops, live in PyTorch, on a roomy device and on tight ones."""

import functools
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor

import simgpu
from bench.harness import machine
from bench.harness.figures import Figures, capacity_cell, print_table, progress, safe_ratio
from bench.workloads import MEASURE_TORCH
from simgpu import peers
from simgpu.peers import DEFAULT, PEERS, TESSALLOC

RATIOS = (1.03, 1.02, 1.01)
SPILL_RATIO = 0.9


def _measure(workload: str, seed: int) -> Figures:
    def run(peer: str, capacity: float, **variables: str) -> Figures:
        job = (MEASURE_TORCH, workload, "--seed", seed)
        if machine.gpu():
            return peers.report(peer, (*job, "--limit", int(capacity)), variables)
        return peers.report(peer, job, simgpu.environment(mib=int(capacity) >> 20) | variables)

    progress(f"loops: {workload}")
    results = {peer: {"roomy": run(peer, machine.ROOMY_MIB << 20)} for peer in PEERS}
    live = results[DEFAULT]["roomy"]["live"]

    def fits(peer: str, ratio: float) -> bool:
        results[peer][str(ratio)] = figures = run(peer, ratio * live)
        return figures["fits"]

    for peer, figures in results.items():
        figures["reserved"] = figures["roomy"]["reserved"] / live
        figures["safe"] = safe_ratio(RATIOS, functools.partial(fits, peer))
    spilling = run(TESSALLOC, SPILL_RATIO * live, TESSALLOC_CONF="spill:8GiB")
    results[TESSALLOC]["spilled"] = spilling["spilled"] / live if spilling["fits"] else None
    return results


def measure(options: Namespace) -> Figures:
    machine.environment()  # which builds the simulated GPU, before threads would race to
    with ThreadPoolExecutor(1 if machine.gpu() else options.jobs) as pool:
        measured = pool.map(lambda name: _measure(name, options.seed), options.workloads)
        return dict(zip(options.workloads, measured, strict=True))


def show(results: Figures) -> None:
    def row(name: str, by_peer: Figures) -> list[str]:
        cells = [capacity_cell(RATIOS, figures) for figures in by_peer.values()]
        spilled = by_peer[TESSALLOC]["spilled"]
        return [name, *cells, "OOM" if spilled is None else f"{spilled:.3f}"]

    header = ["safe capacity (reserved, roomy)", *PEERS, f"spilled at {SPILL_RATIO}"]
    print_table(header, map(row, results, results.values()))
