"""What several jobs share. Their tensors are large and their arithmetic is cheap."""

from collections.abc import Iterable, Iterator

import torch
from torch import nn

ROWS = (24, 40, 33, 64, 48, 80)


def batches(width: int, scale: int = 1, seed: int = 0) -> Iterator[torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    for rows in ROWS:
        yield torch.rand(rows * scale, width, generator=generator)


def clips(frames: int, seed: int = 0) -> Iterator[torch.Tensor]:
    """Large batches, which a job averages over their frames."""
    for batch in batches(2048, seed=seed):
        yield batch[:, None].repeat(1, frames, 1)


def prefetched(source: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Prepares the next batch on a side stream, with the waits that PyTorch asks for."""
    side, ahead = torch.cuda.Stream(), None
    for batch in source:
        ready = ahead
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.stream(side):
            ahead = (batch.pin_memory().cuda(non_blocking=True) - 0.5) * 4
        if ready is not None:
            ready.record_stream(torch.cuda.current_stream())
            yield ready
    torch.cuda.current_stream().wait_stream(side)
    ahead.record_stream(torch.cuda.current_stream())
    yield ahead


def large_weights() -> nn.Sequential:
    layers = (nn.Sequential(nn.Linear(2048, 2048), nn.LayerNorm(2048), nn.GELU()) for _ in range(4))
    return nn.Sequential(*layers).cuda()


def large_activations() -> nn.Sequential:
    def block() -> nn.Module:
        wide = nn.Linear(16, 2048), nn.ReLU(), nn.Dropout(0.1), nn.LayerNorm(2048)
        return nn.Sequential(*wide, nn.Linear(2048, 16))

    return nn.Sequential(block(), block()).cuda()
