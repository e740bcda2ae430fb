"""One rank of four under torchrun, with three spawned workers, that reads a dataset's records.
The first rank prints the whole job's memory as JSON. Usage: ranks.py shared | none"""

import json
import os
import sys
from typing import Any

import torch.distributed as dist
from torch.utils.data import DataLoader

import tessalloc
from bench.workloads.host_patterns import annotations, pss_mib


def count(batch: list[Any]) -> int:
    return len(batch)


def main(kind: str) -> None:
    dist.init_process_group("gloo")
    records: Any = range(150_000)
    if kind == "shared":
        records = tessalloc.SharedList.once("annotations", annotations)
    options = {"num_workers": 3, "persistent_workers": True, "multiprocessing_context": "spawn"}
    loader = DataLoader(records, 256, shuffle=True, collate_fn=count, **options)
    read = sum(loader)
    dist.barrier()
    if dist.get_rank() == 0:
        packed = getattr(records, "nbytes", 0) / 2**20
        print(json.dumps({"read": read, "mib": pss_mib(os.getppid()), "packed": packed}))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
