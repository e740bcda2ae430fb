"""Trains deterministically on images of varying size, and prints each loss exactly."""

import hashlib
import json
import random

import torch
from torch import nn

import simgpu
import tessalloc

if simgpu.active():
    from simgpu import shape_only  # noqa: F401

torch.use_deterministic_algorithms(True)
torch.backends.cudnn.benchmark = False
torch.manual_seed(1)
draw = random.Random(1)

stem = nn.Sequential(
    *(nn.Conv2d(3, 32, 3, 2), nn.BatchNorm2d(32), nn.SiLU()),
    *(nn.Conv2d(32, 64, 3, 2), nn.BatchNorm2d(64), nn.SiLU()),
    nn.Conv2d(64, 128, 3, 2),
)
encoder = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
model = nn.ModuleList([stem, encoder]).cuda()
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

losses, kept = [], []
for _ in range(60):
    images = torch.randn(16, 3, draw.randrange(64, 288), draw.randrange(64, 288), device="cuda")
    tokens = stem(images).flatten(2).transpose(1, 2)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        encoded = encoder(tokens)
    kept.append(encoded.detach().clone())  # survivors, which fragment the memory and are read later
    loss = (encoded - tokens.flip(1)).square().mean() + draw.choice(kept).mean() * encoded.mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.detach())

weights = hashlib.sha256(repr([weight.tolist() for weight in model.parameters()]).encode())
result = {"losses": [loss.item().hex() for loss in losses], "weights": weights.hexdigest()}
if torch.cuda.get_allocator_backend() == "tessalloc":
    result |= tessalloc.stats()
print(json.dumps(result))
