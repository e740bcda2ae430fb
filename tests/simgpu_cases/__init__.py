"""Checks of the simulated GPU itself, which run on it. Those of one module share a process."""

import json
import os
import traceback
from pathlib import Path

import simgpu


def violations():
    return simgpu.controls().simgpu_take_violations().decode()


def cases_of(namespace):
    return {name: case for name, case in namespace.items() if name.startswith("check_")}


def run_all(namespace, folder):
    """Writes each case's failure, or nothing. A violation that it has not taken is a failure."""
    import torch

    failures = {}
    for name, case in cases_of(namespace).items():
        try:
            case()
            torch.cuda.synchronize()
            failures[name] = violations()
        except Exception:
            failures[name] = traceback.format_exc() + violations()
    Path(folder, f"{os.environ.get('RANK', 0)}.json").write_text(json.dumps(failures))
