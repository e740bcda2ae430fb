"""Trains with one batch that is far too large for the limit given, if any, and prints each step's
loss exactly and its time. Its outputs outlive the peak."""

import json
import sys
import time

import torch
from torch import nn

import tessalloc

HUGE_STEP = 8
torch.use_deterministic_algorithms(True)
torch.manual_seed(1)
if sys.argv[1:]:
    torch.cuda.set_per_process_memory_fraction(int(sys.argv[1]) / torch.cuda.mem_get_info()[1])
model = nn.Sequential(*(nn.Sequential(nn.Linear(2048, 2048), nn.GELU()) for _ in range(6))).cuda()
optimizer = torch.optim.Adam(model.parameters(), 1e-4)
is_ours = torch.cuda.get_allocator_backend() == "tessalloc"

losses, seconds, kept = [], [], []
for step in range(12):
    started = time.perf_counter()
    output = model(torch.randn(16384 if step == HUGE_STEP else 8192, 2048, device="cuda"))
    kept.append(output[:1024].detach().clone())
    loss = (output[:1024] - kept[max(0, step - 1)].flip(0)).square().mean() + output.mean()
    del output
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item().hex())
    tessalloc.return_spilled()
    tessalloc.step_end()
    seconds.append(time.perf_counter() - started)

result = {"losses": losses, "seconds": seconds[HUGE_STEP - 1 : HUGE_STEP + 2]}
result |= {"live": torch.cuda.max_memory_allocated()}
print(json.dumps(result | (tessalloc.stats() if is_ours else {})))
