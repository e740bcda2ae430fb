import contextlib

import pytest
from kernels import MIB, address, block, cuda, fill, gpu, verify
from paddle.device.cuda.graphs import CUDAGraph

import tessalloc


@contextlib.contextmanager
def capturing(mode="thread_local"):
    graph = CUDAGraph(mode=mode)
    graph.capture_begin()
    try:
        yield graph
    finally:
        graph.capture_end()


def churn(mib):
    survivors = [fill(block(mib / 16), seed) for seed in range(16)][::2]
    fill(block(mib / 2), 99)
    del survivors
    cuda.empty_cache()


@pytest.mark.parametrize("mode", ["thread_local", "global", "relaxed"])
def test_a_graphs_memory_stays_put_until_it_is_reset(mode):
    gpu.simgpu_hold_work(1)
    with capturing(mode) as graph:
        verify(fill(block(100), 1), 1)
        result = fill(block(60) + 1, 2)
    for _ in range(2):
        churn(700)
        graph.replay()
        verify(result, 2)
    assert cuda.memory_reserved() == gpu.simgpu_used(0) >= 100 * MIB
    graph.reset()
    verify(result, 2)
    del result
    fill(block(980), 3)


def test_a_capture_is_served_while_the_cache_fills_the_device():
    block(1000)
    flushes = tessalloc.stats()["cache_flushes"]
    with capturing() as graph:
        verify(fill(block(600), 1), 1)
    assert tessalloc.stats()["cache_flushes"] == flushes
    churn(350)
    graph.replay()
    graph.reset()


def test_an_input_that_is_freed_during_the_capture_is_kept_for_the_graph():
    tensor = fill(block(100), 1)
    was_at = address(tensor)
    with capturing() as graph:
        verify(tensor, 1)
        del tensor
    assert address(fill(block(100), 2)) != was_at
    cuda.empty_cache()
    graph.replay()
    graph.reset()


def test_a_refusal_during_a_capture_is_explained_and_spoils_nothing():
    with capturing() as graph:
        result = fill(block(10), 1)
        with pytest.raises(MemoryError, match="Verdict"):
            block(2048)
    graph.replay()
    verify(result, 1)
    graph.reset()


def test_a_capture_on_a_scripts_stream():
    side = cuda.Stream()
    with cuda.stream_guard(side):
        with capturing() as graph:
            result = fill(block(50), 1)
        graph.replay()
    side.synchronize()
    churn(700)
    graph.replay()
    side.synchronize()
    verify(result, 1)
    graph.reset()


def test_a_refused_second_capture_leaves_the_first_open():
    with capturing() as graph:
        with pytest.raises((OSError, RuntimeError, SystemError), match=r"(?i)captur"):
            CUDAGraph().capture_begin()
        result = fill(block(50), 1)
        assert tessalloc.stats()["live_bytes"] >= 50 * MIB
    graph.replay()
    verify(result, 1)
    graph.reset()
