"""Runs PaddleSeg's UNet3+ on a 12 GiB simulated GPU, and on what a context might leave of one."""

import importlib.metadata
import re
import signal
import subprocess
from pathlib import Path

from figures import print_table
from paddle_peers import DEFAULT, TESSALLOC, VIRTUAL, run

TRAIN = Path(__file__).with_name("paddleseg_train.py")
CAPACITIES_MIB = (12288, 11264)
CONTENDERS = ((DEFAULT, ""), (VIRTUAL, ""), (TESSALLOC, ""), (TESSALLOC, "spill:1GiB"))


def outcome(result: subprocess.CompletedProcess[str]) -> str:
    if result.returncode == 0:
        return result.stdout.splitlines()[-1]
    if result.returncode == -signal.SIGABRT and "BadAlloc" in result.stderr:
        return "aborts on BadAlloc"
    if "MemoryError" not in result.stderr:
        raise RuntimeError(f"the job failed for another reason:\n{result.stderr[-3000:]}")
    verdict = re.search(r"Verdict: (\w+)", result.stderr)
    return f"MemoryError, verdict {verdict[1]}" if verdict else "MemoryError"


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
