"""The least memory that each allocator needs, and what it takes where there is plenty."""

from argparse import Namespace
from pathlib import Path

from bench.harness import machine, recorder, trace_set
from bench.harness.figures import Figures, capacity_cell, print_table, progress, safe_ratio
from bench.harness.player import Player
from simgpu.peers import RMM, TESSALLOC
from tessalloc.traces.events import Recording
from tessalloc.traces.replay import load

RECORDED_SEED = 1  # of the loops in bench/traces
RATIOS = (
    *(3, 2, 1.75, 1.5, 1.4, 1.3, 1.2, 1.16, 1.12),
    *(1.08, 1.06, 1.04, 1.03, 1.02, 1.015, 1.01, 1.005),
)


def _measure(player: Player, trace: Path, live: int) -> Figures:
    roomy = player.play(trace, machine.ROOMY_MIB << 20)
    return {
        "safe": safe_ratio(RATIOS, lambda ratio: player.play(trace, ratio * live)["fits"]),
        "reserved": roomy["reserved"] / live,
    }


def _traces(options: Namespace) -> dict[str, Recording]:
    if options.seed == RECORDED_SEED:
        loops = {
            name: each for name, each in trace_set.recorded().items() if name in options.workloads
        }
        return loops | trace_set.hostile()
    if options.write:
        raise SystemExit(f"the manual's table of capacity is that of seed {RECORDED_SEED}")
    return {name: load(recorder.loop_with_seed(name, options.seed)) for name in options.workloads}


def measure(options: Namespace) -> Figures:
    traces = _traces(options)
    results: Figures = {name: {} for name in traces}
    with machine.saved(traces) as paths:
        for peer in machine.native_peers():
            progress(f"capacity: {peer}")
            with machine.player(peer) as player:
                for name, trace in traces.items():
                    results[name][peer] = _measure(player, paths[name], trace.peak_live_bytes)
    return results


def show(results: Figures) -> None:
    def cell(peer: str, figures: Figures) -> str:
        return capacity_cell(RATIOS, figures, with_reserved=peer != RMM)

    rows = ([name, *map(cell, by_peer, by_peer.values())] for name, by_peer in results.items())
    print_table(["safe capacity (reserved, roomy)", *next(iter(results.values()))], rows)


def plot(results: Figures, title: str, path: Path) -> None:
    from matplotlib import pyplot, ticker

    figure, axes = pyplot.subplots(figsize=(9, 4.6), layout="constrained")
    for peer, marker in zip(next(iter(results.values())), "sD^vo", strict=False):
        extra = [100 * ((each[peer]["safe"] or 2 * RATIOS[0]) - 1) for each in results.values()]
        style = {"marker": "o", "color": "black", "s": 22} if peer == TESSALLOC else {"s": 70}
        axes.scatter(extra, list(results), label=peer, **{"marker": marker, "alpha": 0.8} | style)
    axes.set(xscale="log", title=title, xlabel="memory needed beyond the peak of live bytes")
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}%"))
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=100)
