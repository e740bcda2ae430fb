"""Jobs on one device."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from real_jobs.parts import batches, clips, large_activations, large_weights, prefetched


def prefetcher() -> tuple[list, nn.Module]:
    model, losses = large_weights(), []
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    for batch in prefetched(clips(64)):
        loss = model(batch.mean(1)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return losses, model


def checkpointing() -> tuple[list, nn.Module]:
    model, losses = large_activations(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for batch in batches(16, scale=64):
        hidden = checkpoint(model[0], batch.cuda(), use_reentrant=False)
        loss = checkpoint(model[1], hidden, use_reentrant=True).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return losses, model


def mixed_precision() -> tuple[list, nn.Module]:
    """The scale starts too high, so that the first step is skipped."""
    model, losses = large_weights(), []
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler(init_scale=2.0**40, backoff_factor=2.0**-28)
    for batch in batches(2048):
        with torch.autocast("cuda", torch.half):
            loss = model(batch.cuda()).square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        losses.append(loss.detach())
    assert scaler.get_scale() == 2.0**12
    return losses, model
