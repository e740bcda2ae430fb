"""What applies to whichever framework is in use. The adapters know nothing of each other."""

import sys

from tessalloc import paddle, torch


def stats(device: int | None = None) -> dict[str, int]:
    """Tessalloc's own figures for a device, by default the current one."""
    is_paddles = paddle.is_in_use() or (not torch.is_installed() and "paddle" in sys.modules)
    return paddle.stats(device) if is_paddles else torch.stats(device)
