"""Jobs on two ranks, each with its own data."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from real_jobs.parts import clips, large_weights, prefetched


def train(model: nn.Module, data: Iterable[torch.Tensor]) -> tuple[list, nn.Module]:
    optimizer, losses = torch.optim.AdamW(model.parameters(), fused=True), []
    for batch in data:
        loss = model(batch.mean(1)).float().square().mean()
        loss.backward()
        dist.all_reduce(mean := loss.detach().clone(), dist.ReduceOp.AVG)
        losses.append(mean.cpu())  # as a job that logs does, so the backward pass has ended
        optimizer.step()
        optimizer.zero_grad()
    return losses, model


def sharded(**options: object) -> nn.Module:
    model = large_weights()
    for module in (*model, model):
        fully_shard(module, **options)
    return model


def ddp() -> tuple[list, nn.Module]:
    model = nn.parallel.DistributedDataParallel(large_weights())
    return train(model, (batch.cuda() for batch in clips(32, dist.get_rank())))


def fsdp2() -> tuple[list, nn.Module]:
    model = sharded(mp_policy=MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float))
    return train(model, (batch.cuda() for batch in clips(320, dist.get_rank())))


def fsdp2_with_prefetcher() -> tuple[list, nn.Module]:
    """The optimizer reads gradients of another stream, which are freed without record_stream."""
    return train(sharded(), prefetched(clips(160, dist.get_rank())))
