"""The allocator as PyTorch sees it. test_in_torch.py runs these on two simulated 1 GiB GPUs."""

import gc

import pytest
import torch

import tessalloc
from helpers import gpu, switch_expandable

torch.cuda.memory.change_current_allocator(tessalloc.torch.allocator())


@pytest.fixture(autouse=True)
def clean_device():
    torch.cuda.init()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    yield
    gpu.simgpu_hold_work(0)
    gpu.simgpu_stop_failing()
    switch_expandable(True)
    torch.cuda.memory._record_memory_history(None)
    torch.cuda.set_per_process_memory_fraction(1.0)
    torch._C._cuda_clearCublasWorkspaces()
    gc.collect()
    torch.cuda.empty_cache()
    assert gpu.simgpu_take_violations() == b""
    assert [gpu.simgpu_used(device) for device in (0, 1)] == [0, 0]
