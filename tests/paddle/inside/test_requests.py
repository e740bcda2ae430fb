import ctypes
import os

import numpy as np
import pytest
from kernels import MIB, block, cuda, fill, gpu, verify

import paddle
import tessalloc


def test_paddles_statistics_keep_their_meaning():
    before = cuda.memory_allocated()
    tensors = [paddle.empty([1], "int8"), block(100)]
    assert cuda.memory_allocated() - before == 256 + 100 * MIB  # as stock rounds
    assert tessalloc.stats()["live_bytes"] == cuda.memory_allocated()
    assert gpu.simgpu_calls(b"cudaMalloc") == 0

    del tensors
    assert cuda.memory_allocated() == before
    assert cuda.max_memory_allocated() >= before + 100 * MIB
    assert cuda.memory_reserved() == gpu.simgpu_used(0) >= 100 * MIB
    assert cuda.max_memory_reserved() == tessalloc.stats()["peak_reserved_bytes"]

    cuda.empty_cache()
    assert cuda.memory_reserved() == gpu.simgpu_used(0) <= 4 * MIB


def test_values_survive_the_round_trip():
    arrays = [np.random.default_rng(size).random(size) for size in (1, 33, 5000, 100000)]
    for array, tensor in zip(arrays, list(map(paddle.to_tensor, arrays)), strict=True):
        assert tensor.place.is_gpu_place()
        np.testing.assert_array_equal(tensor.numpy(), array)


def test_scattered_gaps_serve_one_large_tensor():
    gpu.simgpu_hold_work(1)
    survivors = [fill(block(48), seed) for seed in range(20)][::2]
    large = fill(block(480), 99)
    for index, tensor in enumerate(survivors):
        verify(tensor, 2 * index)
    verify(large, 99)
    assert tessalloc.stats()["remapped_bytes"] > 0


def test_a_refusal_is_an_explained_memory_error_and_keeps_the_cache():
    block(300)
    before = tessalloc.stats()
    with pytest.raises(MemoryError, match=r"(?s)^CUDA out of memory.*2\.00 GiB.*Verdict: .*Cure: "):
        block(2048)
    after = tessalloc.stats()
    assert after["ooms"] == before["ooms"] + 2  # Paddle asks again after its wait
    assert after["cache_flushes"] == before["cache_flushes"]
    assert after["reserved_bytes"] >= 300 * MIB
    verify(fill(block(900), 1), 1)


def test_a_refusal_in_the_backward_pass_is_a_memory_error():
    x = block(400)
    x.stop_gradient = False
    loss = (x * x).sum()
    with pytest.raises(MemoryError, match="Verdict"):
        loss.backward()


def test_a_driver_error_is_an_exception_and_not_an_abort():
    gpu.simgpu_fail(b"cuMemMap", 0, 1000, 999)
    with pytest.raises(RuntimeError, match="Tessalloc: cuMemMap"):
        block(100)


def test_other_libraries_get_plain_memory_and_our_idle_pages():
    block(900)
    live = tessalloc.stats()["live_bytes"]
    driver, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert driver.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(600 * MIB)) == 0
    assert tessalloc.stats()["live_bytes"] == live
    assert gpu.simgpu_used(0) == cuda.memory_reserved() + 600 * MIB
    assert driver.cuMemFree_v2(pointer) == 0


def test_each_device_has_its_own_figures():
    paddle.set_device("gpu:1")
    try:
        tensor = verify(fill(block(64), 1), 1)
        assert tessalloc.stats()["live_bytes"] == cuda.memory_allocated(1) >= 64 * MIB
        assert cuda.memory_reserved(1) == gpu.simgpu_used(1)
        assert tessalloc.stats(0)["live_bytes"] < 64 * MIB
        del tensor
    finally:
        paddle.set_device("gpu:0")


def test_a_forked_child_may_free_but_not_allocate():
    tensor = fill(block(8), 5)
    if (child := os.fork()) == 0:
        del tensor
        try:
            block(8)
        except RuntimeError as error:
            os._exit(0 if "child of a fork" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    verify(tensor, 5)


def test_mapped_memory_is_not_sent_to_another_process():
    tensor = block(8)
    with pytest.raises(tessalloc.TessallocError, match="cannot send"):
        tensor.value().get_tensor()._share_cuda()
