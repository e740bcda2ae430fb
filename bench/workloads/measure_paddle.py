"""Runs one Paddle workload under whichever allocator is active, and prints its figures as JSON."""

import argparse
import itertools
import json
import time
from random import Random

import paddle
import simgpu
from bench.workloads.paddle_models import WORKLOADS


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--bystanders", type=int, default=0, help="further live tensors")
    parser.add_argument("--pending", action="store_true", help="let the GPU lag by one step")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    gpu = simgpu.controls()
    gpu.simgpu_hold_work(int(options.pending))
    sizes = Random(0)
    bystanders = [paddle.empty([sizes.randint(1, 16384)]) for _ in range(options.bystanders)]
    ends = []
    try:
        for _ in WORKLOADS[options.workload](Random(options.seed)):
            gpu.simgpu_end_step()
            ends.append(time.perf_counter())
        fits = True
    except MemoryError:
        fits = False
    del bystanders
    if violations := gpu.simgpu_take_violations():
        raise SystemExit(violations.decode())
    figures = {
        "fits": fits,
        "live": paddle.device.cuda.max_memory_allocated(),
        "reserved": gpu.simgpu_peak(0),  # believe the device, not the allocator
        "calls": gpu.simgpu_memory_calls(),
        "step_seconds": [after - before for before, after in itertools.pairwise(ends)],
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
