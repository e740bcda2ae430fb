"""MemPool with and without an allocator of its own, the history, the profiler and peer copies."""

import ctypes
import json

import torch
from torch.cuda import _memory_viz

import probes

MIB = 1 << 20
data = torch.randint(256, (5 * MIB,), dtype=torch.uint8)
torch.cuda.memory._record_memory_history(stacks="python")
plugin = torch.cuda.memory.CUDAPluggableAllocator(
    str(probes.build("neighbour")), "pool_allocate", "pool_free"
)
found = {}

for name, allocator in (("pool", None), ("custom_pool", plugin.allocator())):
    with torch.cuda.use_mem_pool(torch.cuda.MemPool(allocator)):
        tensor = data.cuda()
    handle, address = ctypes.create_string_buffer(64), ctypes.c_void_p(tensor.data_ptr())
    is_plain = ctypes.CDLL(None).cudaIpcGetMemHandle(handle, address) == 0
    found[name] = is_plain and torch.equal(tensor.cpu(), data)

activities = [torch.profiler.ProfilerActivity.CPU]
with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
    tensor = data.cuda()
found["profiler"] = any(e.nbytes() == data.nbytes for e in profile.profiler.kineto_results.events())

snapshot = torch.cuda.memory._snapshot()
found["stacks"] = "pools.py" in _memory_viz.memory(snapshot, format_flamegraph=str)
total = sum(segment["total_size"] for segment in snapshot["segments"])
found["snapshot"] = total == torch.cuda.memory_reserved()
if torch.cuda.device_count() > 1:
    found["peer_copy"] = torch.equal(tensor.to(1).to(0).cpu(), data)
print(json.dumps(found))
