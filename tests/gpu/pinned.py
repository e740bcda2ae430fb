"""Copies from and to pinned tensors that are dropped at once, on a stream that lags far behind."""

import json
import random

import driver
import torch

import simgpu
import tessalloc

MIB = 1 << 20
draw = random.Random(1)
found = {}

odd = torch.empty(65 * MIB, dtype=torch.uint8, pin_memory=True)
held = torch.cuda.host_memory_stats()["allocated_bytes.current"]
found["exact"] = odd.is_pinned() and odd[MIB:].is_pinned() and held == odd.nbytes
del odd

if simgpu.active():
    simgpu.controls().simgpu_hold_work(1)
copies = []
for value in range(1, 121):
    driver.keep_busy(2)
    source = torch.full((int(2 ** draw.uniform(8, 22)),), value, dtype=torch.uint8).pin_memory()
    copies.append(source[7:].to("cuda", non_blocking=True).to("cpu", non_blocking=True))
    copies[-1].to("cuda", non_blocking=True).to("cpu", non_blocking=True)  # a late write to nothing
    if value % 40 == 0:
        tessalloc.epoch_end()
torch.cuda.synchronize()
found["intact"] = all(bool((copy == value).all()) for value, copy in enumerate(copies, 1))

del copies, source
torch._C._host_emptyCache()
found["released"] = torch.cuda.host_memory_stats()["allocated_bytes.current"] == 0
print(json.dumps(found))
