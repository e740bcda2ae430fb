"""These run inside one process under `tessalloc run`, on two simulated devices of 1 GiB."""

import gc

import pytest
from kernels import cuda, gpu, violations


@pytest.fixture(autouse=True)
def clean_device():
    yield
    gpu.simgpu_stop_failing()
    gpu.simgpu_hold_work(0)
    gc.collect()
    cuda.synchronize()
    cuda.empty_cache()
    assert violations() == ""
