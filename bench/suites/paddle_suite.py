"""Paddle's loops beside Paddle's allocators, in the environment that scripts/test-paddle makes."""

import json
import subprocess
from argparse import Namespace

import simgpu
from bench.harness.figures import Figures
from bench.suites.paddle_loops import PARTS


def measure(options: Namespace) -> Figures:
    flags = ("--json", "--seed", str(options.seed), "--repeats", str(options.repeats))
    results: Figures = {}
    for part in PARTS:
        command = [simgpu.ROOT / "scripts/test-paddle", "bench", part, *flags]
        results |= json.loads(subprocess.check_output(command).splitlines()[-1])
    return results


def show(results: Figures) -> None:
    for part, (_, show_part) in PARTS.items():
        show_part(results[part])
