"""A training loop with a common mistake: it keeps a score that still has its autograd graph."""

import time

import torch
from torch import nn
from torch.utils.data import DataLoader

model = nn.Sequential(nn.Linear(512, 4096), nn.GELU(), nn.Linear(4096, 512)).cuda()
optimizer = torch.optim.Adam(model.parameters())
loader = DataLoader(torch.randn(12_000, 512), batch_size=500)
held_out, history = torch.randn(500, 512).cuda(), []
for _ in range(5):
    for batch in loader:
        time.sleep(0.5)  # as if it read files
        model(batch.cuda()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append(model(held_out).mean())  # .item() is missing
