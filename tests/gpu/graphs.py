"""Trains with CUDA graphs while eager tensors of varying size make pages move, and prints each loss
exactly. With `compile`, through torch.compile's graph trees; else with graphed callables."""

import json
import random
import sys

import torch
from torch import nn
from torch._dynamo.utils import counters

import tessalloc

torch.use_deterministic_algorithms(True)
torch.manual_seed(1)
draw = random.Random(1)
first, second, third = (nn.Sequential(nn.Linear(512, 512), nn.ReLU()).cuda() for _ in range(3))
optimizer = torch.optim.SGD(nn.ModuleList([first, second, third]).parameters(), 0.1)
batch = torch.randn(2048, 512, device="cuda")

if sys.argv[1:] == ["compile"]:
    first, second, third = (
        torch.compile(m, mode="reduce-overhead") for m in (first, second, third)
    )
else:
    samples = ((batch.clone().requires_grad_(wanted),) for wanted in (False, True, True))
    first, second, third = map(torch.cuda.make_graphed_callables, (first, second, third), samples)

losses, kept = [], []
for step in range(12):
    torch.compiler.cudagraph_mark_step_begin()
    hidden = first(batch)
    # A new branch after replays makes graph trees restore a checkpoint.
    loss = (second if step < 6 or step % 2 else third)(hidden).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item().hex())
    del hidden, loss
    kept += [torch.full((draw.randrange(1 << 22, 1 << 23),), 7, device="cuda") for _ in range(4)][
        ::2
    ]
    torch.full((1 << 25,), 7, device="cuda")
    if step % 5 == 4:
        torch.cuda.empty_cache()

result = {
    "losses": losses,
    "bystanders_intact": all(bool((tensor == 7).all()) for tensor in kept),
    "pools": len(
        {segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot()} - {(0, 0)}
    ),
    "skipped_graphs": counters["inductor"]["cudagraph_skips"],
}
if manager := torch._inductor.cudagraph_trees.get_manager(0, False) if sys.argv[1:] else None:
    result["checkpoints"] = manager.debug_checkpointing_counter
if torch.cuda.get_allocator_backend() == "tessalloc":
    result |= tessalloc.stats()
print(json.dumps(result))
