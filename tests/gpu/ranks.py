"""One rank of a job under torchrun: trains with DDP, FSDP and a registered pool, over NCCL."""

import contextlib
import ctypes
import json
import os
import random

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import simgpu

rank = int(os.environ["LOCAL_RANK"])
device = torch.device("cuda", rank)
torch.cuda.set_device(device)
draw = random.Random(rank)


def fill_and_free():
    tensors, size = [], torch.cuda.mem_get_info()[1] // 200
    with contextlib.suppress(torch.OutOfMemoryError):
        while True:
            tensors.append(torch.empty(size, dtype=torch.uint8, device=device))


def shard_each_layer(model):
    for layer in model:
        fully_shard(layer)
    return fully_shard(model)


def collectives():
    return simgpu.controls().simgpu_calls(b"ncclKernel") if simgpu.active() else 0


def train(wrap):
    model = wrap(nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(3))).to(device))
    optimizer, kept = torch.optim.SGD(model.parameters(), 0.01), []
    before = collectives()
    for step in range(6):
        output = model(torch.randn(draw.randrange(500, 9000), 1024, device=device))
        kept.append(output.detach().clone())
        loss = output.square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 3:
            torch.cuda.empty_cache()
    return collectives() > before + 6 if simgpu.active() else bool(loss.isfinite())


def is_started(index):
    flags, active = ctypes.c_uint(), ctypes.c_int()
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuDevicePrimaryCtxGetState(index, ctypes.byref(flags), ctypes.byref(active))
    return bool(active.value)


early = torch.arange(1000).to(device) if rank == 0 else torch.empty(1000, dtype=int, device=device)
fill_and_free()  # so that NCCL finds the device full
dist.init_process_group("nccl", device_id=device)
dist.broadcast(early, 0)
found = {"broadcast": torch.equal(early.cpu(), torch.arange(1000))}
del early
found["ddp"] = train(lambda model: nn.parallel.DistributedDataParallel(model, [rank]))
found["fsdp"] = train(lambda model: FullyShardedDataParallel(model, device_id=rank))
found["fully_shard"] = train(shard_each_layer)

backend, pool = dist.group.WORLD._get_backend(device), torch.cuda.MemPool()
backend.register_mem_pool(pool)
with torch.cuda.use_mem_pool(pool):
    registered = torch.arange(1000).to(device)
dist.broadcast(registered, 0)
found["registered_pool"] = torch.equal(registered.cpu(), torch.arange(1000))
backend.deregister_mem_pool(pool)

found["on_tessalloc"] = torch.cuda.get_allocator_backend() == "tessalloc"
found["own_device_only"] = [i for i in range(torch.cuda.device_count()) if is_started(i)] == [rank]
everywhere = torch.tensor(list(found.values()), dtype=torch.int32).to(device)
dist.all_reduce(everywhere, dist.ReduceOp.MIN)
found = dict(zip(found, map(bool, everywhere.tolist()), strict=True))
dist.destroy_process_group()
if rank == 0:
    print(json.dumps(found))
