"""Fills and checks tensors on streams that lag far behind the host, in too little memory."""

import contextlib
import json
import random

import driver
import torch

import simgpu
import tessalloc

LIMIT = 1 << 30
if simgpu.active():
    simgpu.controls().simgpu_hold_work(1)
torch.cuda.set_per_process_memory_fraction(LIMIT / torch.cuda.mem_get_info()[1])
streams = [torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()]
wrong = {stream: torch.zeros((), dtype=torch.long, device="cuda") for stream in streams}
torch.cuda.synchronize()
draw = random.Random(1)
live = []


def check(tensor, value, stream):
    with torch.cuda.stream(stream):
        driver.keep_busy(draw.choice([0, 0, 2]))
        wrong[stream] += (torch.stack(tensor.aminmax()) != value).any()


for value in range(3000):
    while sum(tensor.nbytes for tensor, _, _ in live) > 0.7 * LIMIT or len(live) > 60:
        check(*live.pop(draw.randrange(len(live))))
    owner, reader = draw.sample(streams, 2)
    with torch.cuda.stream(owner), contextlib.suppress(torch.OutOfMemoryError):
        words = int(2 ** draw.uniform(draw.choice([6, 20]), 25.5))
        live.append((torch.full((words,), value, dtype=torch.int32, device="cuda"), value, owner))
        if draw.random() < 0.2:
            reader.wait_stream(owner)
            live[-1][0].record_stream(reader)
            check(live[-1][0], value, reader)
while live:
    check(*live.pop())

torch.cuda.synchronize()
print(json.dumps({"wrong_tensors": sum(map(int, wrong.values())), **tessalloc.stats()}))
