"""Copies are the only work whose bytes the simulated GPU moves, so graphs are made of them."""

import threading

import pytest
import torch

import tessalloc
from helpers import MIB, capture, churn, empty, fill_device, gpu, holds, pattern, since


def pool_bytes(pool):
    segments = torch.cuda.memory_snapshot()
    return sum(segment["total_size"] for segment in segments if segment["segment_pool_id"] == pool)


def test_a_graph_replays_exactly_after_pressure_and_flushes():
    source = pattern(8 * MIB, 1).cuda()
    graph, output = capture(lambda: source.clone().clone().clone())
    for seed in (2, 3):
        churn()
        bystanders = [pattern(8 * MIB, 9).cuda() for _ in range(4)]
        source.copy_(pattern(8 * MIB, seed))
        graph.replay()
        assert holds(output, seed)
        assert all(holds(tensor, 9) for tensor in bystanders)
        torch.cuda.empty_cache()
    assert tessalloc.stats()["remapped_bytes"] > 0
    del graph
    churn()
    assert holds(output, 3)


def test_graphs_share_a_pool():
    source = pattern(16 * MIB, 1).cuda()
    first, middle = capture(lambda: source.clone().clone())
    second, output = capture(middle.clone, pool=first.pool())
    assert 48 * MIB > pool_bytes(first.pool()) >= 32 * MIB
    first.replay()
    del first
    churn()
    second.replay()
    assert holds(output, 1)


def test_capture_on_several_streams():
    source, side = pattern(4 * MIB, 1).cuda(), torch.cuda.Stream()
    other = pattern(4 * MIB, 2).cuda()

    def fork_and_join():
        main = torch.cuda.current_stream()
        staged = source.clone()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            left = staged.clone().clone()
        staged.record_stream(side)
        del staged
        right = other.clone().clone()
        main.wait_stream(side)
        return left, right

    graph, (left, right) = capture(fork_and_join)
    graph.replay()
    assert holds(left, 1)
    assert holds(right, 2)


def test_capture_with_the_device_full_of_cache_and_work_pending():
    source = pattern(32 * MIB, 1).cuda()
    gpu.simgpu_hold_work(1)
    churn()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()  # which, unlike torch.cuda.graph, neither waits nor flushes
        output = source.clone().clone()
        graph.capture_end()
    churn()
    graph.replay()
    assert holds(output, 1)


def test_an_oom_in_a_capture_spoils_nothing():
    source = pattern(MIB, 1).cuda()

    def work():
        with pytest.raises(torch.OutOfMemoryError):
            empty(2000 * MIB)
        return source.clone()

    graph, output = capture(work)
    graph.replay()
    assert holds(output, 1)


def test_a_loader_thread_allocates_during_a_capture():
    source, side, served = pattern(MIB, 1).cuda(), torch.cuda.Stream(), []

    def load():
        for size in range(1, 40):
            empty(size * 9 * MIB).record_stream(side)
            served.append(size)

    def work():
        thread = threading.Thread(target=load)
        thread.start()
        thread.join()
        return source.clone()

    graph, output = capture(work)
    graph.replay()
    assert len(served) == 39
    assert holds(output, 1)


def test_graphed_callables_train():
    model = torch.nn.Sequential(torch.nn.Linear(256, 2048), torch.nn.Dropout()).cuda()
    batch = torch.empty(512, 256, device="cuda")
    graphed = torch.cuda.make_graphed_callables(model, (batch,))
    launches = gpu.simgpu_calls(b"cudaGraphLaunch")
    for _ in range(3):
        graphed(batch).sum().backward()
        churn()
    assert gpu.simgpu_calls(b"cudaGraphLaunch") == launches + 6
    del model.forward


def test_a_checkpoint_brings_a_replayed_graphs_tensors_back():
    source = pattern(4 * MIB, 1).cuda()
    graph, outputs = capture(lambda: [source.clone(), source[:999].clone(), source.clone()])
    del outputs[0]
    addresses = {tensor.data_ptr() for tensor in outputs}
    checkpoint = torch._C._cuda_getCheckpointState(0, graph.pool())
    before = torch.cuda.memory_snapshot(graph.pool())
    outputs.clear()
    later, stale = capture(lambda: empty(6 * MIB), pool=graph.pool())
    assert not torch._C._cuda_checkPoolLiveAllocations(0, graph.pool(), addresses)

    torch._C._cuda_setCheckpointPoolState(0, checkpoint, [stale.untyped_storage()._cdata], [])
    assert torch._C._cuda_checkPoolLiveAllocations(0, later.pool(), addresses)
    assert torch.cuda.memory_snapshot(graph.pool()) == before
    for address in addresses:
        torch._C._cuda_cudaCachingAllocator_raw_delete(address)


@since("2.13")
def test_storage_comes_back_at_its_address():
    def work():
        tensors = [empty(size) for size in (600, 3 * MIB) for _ in range(3)]
        addresses = [tensor.data_ptr() for tensor in tensors]
        for tensor in tensors:
            tensor.untyped_storage().resize_(0)
        for tensor, address in reversed(list(zip(tensors, addresses, strict=True))):
            tensor.untyped_storage()._resize_with_addr_(tensor.numel(), address)
            assert tensor.data_ptr() == address
        with pytest.raises(RuntimeError, match="exact address"):
            empty(0).untyped_storage()._resize_with_addr_(600, addresses[0])
        return tensors[0].clone()

    work()
    capture(work)


@since("2.13")
def test_statistics_name_each_pool():
    graph, _ = capture(lambda: empty(10 * MIB).clone())
    by_pool = torch.cuda.memory_stats_as_nested_dict()["reserved_bytes_by_private_pools"]
    assert by_pool[graph.pool()]["all"]["current"] == pool_bytes(graph.pool()) >= 20 * MIB


def test_a_destroyed_graph_gives_way_without_a_flush():
    graph, _ = capture(lambda: empty(900 * MIB)[:MIB].clone())
    assert len(fill_device(100 * MIB)) == 1
    del graph, _
    assert len(fill_device(100 * MIB)) == 10
