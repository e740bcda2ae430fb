"""Imports the jobs once, and then forks each job's ranks onto devices of their own."""

import ctypes
import hashlib
import importlib
import json
import multiprocessing
import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch._dynamo  # which each optimizer would import
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import simgpu
from real_jobs import JOBS, MIB

HUNG_AFTER_SECONDS = 600

Job = Callable[[], tuple[list, torch.nn.Module]]


def digest(model: torch.nn.Module) -> str:
    hashed = hashlib.sha256()
    for weight in model.state_dict().values():
        local = weight.to_local() if isinstance(weight, DTensor) else weight
        hashed.update(local.cpu().flatten().view(torch.uint8).numpy())
    return hashed.hexdigest()


def run_rank(job: Job, rank: int, ranks: int, mib: int, folder: Path) -> None:
    os.environ["SIMGPU_VIOLATIONS"] = str(folder / "violations")
    simgpu.controls().simgpu_reset(ranks, ctypes.c_size_t(mib * MIB), 1)
    torch.cuda.set_device(rank)
    torch.manual_seed(0)
    found = {"allocator": torch.cuda.get_allocator_backend(), "values": None, "error": ""}
    if ranks > 1:
        store, device = dist.FileStore(str(folder / "store"), ranks), torch.device("cuda", rank)
        dist.init_process_group("nccl", store=store, rank=rank, world_size=ranks, device_id=device)
    found["outside"] = simgpu.controls().simgpu_used(rank) - torch.cuda.memory_reserved()
    try:
        results, model = job()
        found["values"] = [[each.tolist() for each in results], digest(model)]
        torch.cuda.synchronize()
    except Exception:
        found["error"] = traceback.format_exc()
    # The one includes rounding, and the other blocks that wait for another stream.
    stats = torch.cuda.memory_stats()
    found["live"] = min(stats["allocated_bytes.all.peak"], stats["requested_bytes.all.peak"])
    (folder / f"{rank}.json").write_text(json.dumps(found))
    if found["error"]:
        os._exit(1)
    if ranks > 1:
        dist.destroy_process_group()


def run_job(job: Job, ranks: int, mib: int, folder: Path) -> None:
    folder.mkdir()
    fork = multiprocessing.get_context("fork").Process
    children = [fork(target=run_rank, args=(job, r, ranks, mib, folder)) for r in range(ranks)]
    for child in children:
        child.start()
    running = {child.sentinel: child for child in children}
    while running and (ended := wait(list(running), HUNG_AFTER_SECONDS)):
        child = running.pop(ended[0])
        child.join()
        if child.exitcode != 0:
            break
    for child in running.values():
        child.kill()
        child.join()


def main() -> None:
    for name, mib in json.loads(sys.argv[1]).items():
        module, ranks = JOBS[name]
        job = getattr(importlib.import_module(f"real_jobs.{module}"), name)
        run_job(job, ranks, mib, Path(tempfile.gettempdir(), name))


if __name__ == "__main__":
    main()
