"""Starts one program on the simulated GPU under each of the allocators that Paddle can have."""

import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from simgpu import for_paddle

DEFAULT, VIRTUAL, TESSALLOC = PEERS = ("auto_growth", "virtual memory", "Tessalloc")
MIB = 2**20


def run(
    peer: str, arguments: Sequence[object], mib: int, settings: str = ""
) -> subprocess.CompletedProcess[str]:
    environment = os.environ | for_paddle.environment(mib=mib)
    environment |= {
        "TESSALLOC_CONF": settings,
        "FLAGS_use_virtual_memory_auto_growth": str(int(peer == VIRTUAL)),
        "FLAGS_gpu_allocator_retry_time": "1",  # or each OOM takes ten seconds
    }
    launcher = ["-m", "tessalloc", "run"] if peer == TESSALLOC else []
    command = [sys.executable, *launcher, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)


def report(peer: str, arguments: Sequence[object], mib: int, settings: str = "") -> Any:
    """Runs a program whose last line is JSON."""
    result = run(peer, arguments, mib, settings)
    if result.returncode != 0:
        raise RuntimeError(f"{arguments} failed under {peer}:\n{result.stderr[-3000:]}")
    return json.loads(result.stdout.splitlines()[-1])


def outcome(result: subprocess.CompletedProcess[str]) -> str:
    """A job's last line, or how it ran out of memory."""
    if result.returncode == 0:
        return result.stdout.splitlines()[-1]
    if result.returncode == -signal.SIGABRT and "BadAlloc" in result.stderr:
        return "aborts on BadAlloc"
    if "MemoryError" not in result.stderr:
        raise RuntimeError(f"the job failed for another reason:\n{result.stderr[-3000:]}")
    verdict = re.search(r"Verdict: (\w+)", result.stderr)
    return f"MemoryError, verdict {verdict[1]}" if verdict else "MemoryError"
