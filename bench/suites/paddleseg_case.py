"""Runs PaddleSeg's UNet3+ on a 12 GiB simulated GPU, and on what a context might leave of one."""

import importlib.metadata
import re

from bench import workloads
from bench.harness.figures import print_table
from simgpu.paddle_peers import DEFAULT, TESSALLOC, VIRTUAL, outcome, run

TRAIN = workloads.FOLDER / "paddleseg_train.py"
CAPACITIES_MIB = (12288, 11264)
CONTENDERS = ((DEFAULT, ""), (VIRTUAL, ""), (TESSALLOC, ""), (TESSALLOC, "spill:1GiB"))


def main() -> None:
    version = importlib.metadata.version("paddlepaddle-gpu")
    print(f"Paddle {version} on the simulated GPU (real allocation, no arithmetic)\n", flush=True)
    rows, explanations = [], []
    for mib in CAPACITIES_MIB:
        for peer, settings in CONTENDERS:
            result = run(peer, [TRAIN], mib, settings)
            rows.append([mib, f"{peer} {settings}".strip(), outcome(result)])
            explanations += re.findall(r"MemoryError: CUDA out of memory.*", result.stderr, re.S)
    print_table(["MiB", "allocator", "outcome"], rows)
    print(*explanations, sep="\n")


if __name__ == "__main__":
    main()
