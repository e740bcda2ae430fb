import ctypes
import threading

import pytest
import torch

import probes
from helpers import MIB, capture, churn, empty, gpu, holds, pattern, since

pytestmark = since("2.16")


def test_asking_for_a_capture_calls_the_driver_only_while_one_is_under_way():
    asks = probes.load("c10_probe").is_capture_context
    source, side = empty(MIB), torch.cuda.Stream()

    def work():
        with torch.cuda.stream(side):
            beside = asks(0)
        return asks(0), beside, source.clone()

    assert capture(work)[1][:2] == (1, 0)
    calls = gpu.simgpu_calls(b"cudaStreamGetCaptureInfo")
    assert calls > 0
    assert (asks(0), gpu.simgpu_calls(b"cudaStreamGetCaptureInfo")) == (0, calls)


@pytest.mark.parametrize("on_side_stream", [False, True])
def test_a_lazy_clone_shares_until_it_is_written(on_side_stream):
    with torch.cuda.stream(torch.cuda.Stream() if on_side_stream else None):
        source = pattern(4 * MIB, 1).cuda()
        clone = torch._lazy_clone(source)
        assert torch.cuda.memory_allocated() == 4 * MIB
        source.copy_(pattern(4 * MIB, 2))
        assert holds(clone, 1) and holds(source, 2)


def test_a_clone_made_at_once_is_ordered_on_the_current_stream_and_is_captured():
    source = pattern(4 * MIB, 1).cuda()
    graph, clone = capture(lambda: torch._lazy_clone(source.clone()))
    source.copy_(pattern(4 * MIB, 2))
    graph.replay()
    assert holds(clone, 2)


def test_a_host_pool_serves_only_the_thread_that_entered_it():
    def held_for(size):
        before = torch.cuda.host_memory_stats()["active_bytes.current"]
        kept.append(torch.empty(size, dtype=torch.uint8, pin_memory=True))
        held.append(torch.cuda.host_memory_stats()["active_bytes.current"] - before)

    pool, kept, held = torch.cuda.HostMemPool(), [], []
    with torch.cuda.use_mem_pool(pool):
        assert pool.use_count() == 2
        held_for(3 * MIB)
        thread = threading.Thread(target=held_for, args=(3 * MIB,))
        thread.start()
        thread.join()
    held_for(3 * MIB)
    assert held == [4 * MIB, 3 * MIB, 3 * MIB]  # PyTorch's pools round up

    def work():
        with torch.cuda.use_mem_pool(pool):
            return kept[0].to("cuda", non_blocking=True)

    graph, _ = capture(work)
    assert pool.use_count() == 2
    del graph
    assert pool.use_count() == 1


def test_a_pool_on_python_callbacks():
    def allocate(size, _device, _stream):
        pointer = ctypes.c_void_p()
        gpu.cudaMalloc(ctypes.byref(pointer), ctypes.c_size_t(size))
        live.add(pointer.value)
        return pointer.value

    def free(address, *_):
        live.remove(address)
        gpu.cudaFree(ctypes.c_void_p(address))

    live = set()
    pool = torch.cuda.MemPool.from_py_allocator(allocate, free)
    with torch.cuda.use_mem_pool(pool):
        assert {empty(12 * MIB).data_ptr()} == live
    del pool
    assert not live


def test_a_snapshot_describes_the_reservation_of_every_mapped_run():
    tensors = [empty(30 * MIB) for _ in range(5)]
    del tensors[1::2]
    torch.cuda.empty_cache()
    runs = torch.cuda.memory_snapshot()
    assert len(runs) == 3
    for run in runs:
        assert run["expandable_segment_base"] == runs[0]["address"]
        end = run["address"] + run["total_size"] - run["expandable_segment_base"]
        assert end <= run["expandable_reservation_size"]
        assert end % run["expandable_segment_size"] == 0


def free_addresses(size):
    """The simulated driver takes no hint, but gives the same addresses to the next who asks."""
    base, zero = ctypes.c_uint64(), ctypes.c_uint64(0)
    assert gpu.cuMemAddressReserve(ctypes.byref(base), ctypes.c_size_t(size), zero, zero, zero) == 0
    assert gpu.cuMemAddressFree(base, ctypes.c_size_t(size)) == 0
    return base.value


@pytest.mark.parametrize("in_pool", [False, True])
def test_a_restored_segment_takes_its_tensor_back_and_never_moves(in_pool):
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    pool, tensor = torch.cuda.MemPool(), empty(12 * MIB)
    (saved,) = torch.cuda.memory_snapshot()
    storage = tensor.untyped_storage()
    storage.resize_(0)
    torch.cuda.empty_cache()
    size = 1 << 40  # larger than any gap that something else could take meanwhile
    address = free_addresses(size)
    saved |= {
        "address": address,
        "expandable_segment_base": address,
        "expandable_reservation_size": size,
    }
    pool_id = pool.id if in_pool else (0, 0)
    torch.cuda.memory._restore_expandable_segments([saved], pool_id)
    if in_pool:
        with torch.cuda.use_mem_pool(pool):
            storage._resize_with_addr_(12 * MIB, address)
    else:
        storage._resize_with_addr_(12 * MIB, address)
    tensor.copy_(pattern(12 * MIB, 1)).record_stream(torch.cuda.Stream())
    churn()
    torch.cuda.empty_cache()
    assert (tensor.data_ptr(), holds(tensor, 1)) == (address, True)
    assert torch.cuda.memory_allocated() == 12 * MIB
    assert torch.cuda.memory_reserved() == gpu.simgpu_used(0)
    (found,) = torch.cuda.memory_snapshot()
    assert (found["address"], found["segment_pool_id"]) == (address, pool_id)
