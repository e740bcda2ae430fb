"""What each allocator pays as memory gets tight, with the GPU a step behind the host."""

from argparse import Namespace

from bench.harness import machine, trace_set
from bench.harness.figures import Figures, print_table, progress, spread
from bench.harness.player import LAGGING
from bench.workloads import MEASURE_TORCH
from simgpu import peers
from simgpu.peers import ASYNC, PEERS, TESSALLOC

RATIOS = (1.0, 1.01, 1.02, 1.03, 1.05, 1.1, 1.2)
TIMED_RATIOS = (None, 1.03)
TOTALS = ("calls", "host_waits", "unmapped", "remapped")


def _count() -> Figures:
    traces = trace_set.recorded()
    results: Figures = {}
    with machine.saved(traces) as paths:
        for peer in machine.native_peers():
            progress(f"pressure: {peer}")
            with machine.player(peer) as player:
                for ratio in RATIOS:
                    runs = [
                        player.play(paths[n], ratio * t.peak_live_bytes, LAGGING)
                        for n, t in traces.items()
                    ]
                    keys = (key for key in ("fits", "reserved", *TOTALS) if key in runs[0])
                    totals = {key: sum(run[key] for run in runs) for key in keys}
                    results.setdefault(f"{ratio:.2f}", {})[peer] = totals
    return results


def _time_steps(workload: str, options: Namespace) -> Figures:
    """Seconds for each repeat, or None for an OOM."""
    progress(f"pressure: steps of {workload}")
    job = (MEASURE_TORCH, workload, "--seed", options.seed)
    live = peers.report(TESSALLOC, job, {})["live"]
    times: Figures = {}
    for ratio in TIMED_RATIOS * options.repeats:
        for peer in (*PEERS[:-1], ASYNC, TESSALLOC):
            run = peers.report(peer, (*job, "--limit", int((ratio or 0) * live)), {})
            by_peer = times.setdefault(f"{workload}, {ratio or 'roomy'}", {})
            by_peer.setdefault(peer, []).append(run["step_seconds"] if run["fits"] else None)
    return times


def measure(options: Namespace) -> Figures:
    results = {"totals": _count(), "steps": {}}
    for workload in options.workloads if machine.gpu() else ():
        results["steps"] |= _time_steps(workload, options)
    return results


def show(results: Figures) -> None:
    def total(figures: Figures, key: str) -> str:
        if key not in figures:
            return "-"
        return f"{figures[key] / 2**30:.1f}" if "mapped" in key else f"{figures[key]:,}"

    def step(times: list[float | None]) -> str:
        return "OOM" if None in times else spread([1e3 * each for each in times], ".1f")

    totals = results["totals"]
    print(f"Each cell is {' / '.join(next(iter(totals.values())))}.\n")
    rows = (
        [ratio]
        + [
            " / ".join(total(each, key) for each in by_peer.values())
            for key in ("fits", *TOTALS[:-1])
        ]
        + [total(by_peer[TESSALLOC], TOTALS[-1])]
        for ratio, by_peer in totals.items()
    )
    header = ["capacity", "traces that fit", "driver memory calls", "host waits", "GiB unmapped"]
    print_table([*header, "GiB remapped by Tessalloc"], rows)
    if steps := results["steps"]:
        rows = ([name, *map(step, by_peer.values())] for name, by_peer in steps.items())
        print_table(["ms a step", *next(iter(steps.values()))], rows)
