"""expandable_segments, switched off at run time as vLLM and verl do."""

import ctypes
import threading

import pytest
import torch

import probes
import tessalloc
from helpers import (
    MIB,
    capture,
    churn,
    empty,
    fill_device,
    gpu,
    holds,
    pattern,
    since,
    switch_expandable,
)

set_settings = torch._C._accelerator_setAllocatorSettings


def is_plain(tensor):
    """Whether the allocation that holds it can be exported, as a custom all-reduce does."""
    base_allocation = probes.load("c10_probe").base_allocation
    base_allocation.restype = ctypes.c_void_p
    base = ctypes.c_void_p(base_allocation(ctypes.c_void_p(tensor.data_ptr()), None))
    status = gpu.cudaIpcGetMemHandle(ctypes.create_string_buffer(64), base)
    gpu.cudaGetLastError()
    return status == 0


def kinds():
    return [is_plain(empty(size)) for size in (100, MIB, 3 * MIB, 40 * MIB)]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("way", ["accelerator", "cuda", "c++"])
def test_cached_memory_of_the_other_kind_is_passed_over(way):
    setter = {
        "accelerator": set_settings,
        "cuda": torch.cuda.memory._set_allocator_settings,
        "c++": lambda text: probes.load("c10_probe").set_settings(text.encode()),
    }[way]
    for _ in range(2):
        assert not any(kinds())
        setter("backend:native, expandable_segments: False")
        assert all(kinds())
        setter("max_split_size_mb:64")
        assert all(kinds())
        setter("expandable_segments:True")


def readers():
    def text_of_snapshot():
        return torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"]

    def flag_of_snapshot():
        on = torch.cuda.memory._snapshot()["allocator_settings"]["expandable_segments"]
        return f"expandable_segments:{on}"

    getter = getattr(torch._C, "_accelerator_getAllocatorSettings", None)
    return filter(None, (text_of_snapshot, flag_of_snapshot, getter))


@pytest.mark.parametrize("read", list(readers()))
@pytest.mark.parametrize("was_on", [True, False])
def test_settings_that_were_read_first_can_be_put_back(read, was_on):
    switch_expandable(was_on)
    set_settings("")
    before = read()
    switch_expandable(not was_on)
    assert is_plain(empty(MIB)) == was_on
    set_settings(before)
    assert is_plain(empty(MIB)) != was_on


def test_plain_memory_is_cached_over_steps_and_epochs_and_then_flushed():
    def epoch():
        for _ in range(3):
            tensors = [empty(size) for size in (100, 3 * MIB, 200 * MIB)]
            del tensors
            tessalloc.step_end()
        tessalloc.epoch_end()

    switch_expandable(False)
    epoch()
    calls = gpu.simgpu_memory_calls()
    for _ in range(5):
        epoch()
    assert gpu.simgpu_memory_calls() == calls
    kept = empty(300 * MIB)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == gpu.simgpu_used(0) == kept.numel()


@pytest.mark.parametrize("fraction", [1.0, 0.95])
def test_each_kind_gives_way_to_the_other_and_to_itself_without_an_oom(fraction):
    torch.cuda.set_per_process_memory_fraction(fraction)
    for on, size in [(True, 800), (False, 700), (False, 800), (False, 900), (True, 900)]:
        switch_expandable(on)
        assert is_plain(empty(size * MIB)) != on
    switch_expandable(False)
    empty(900 * MIB)
    with torch.cuda.use_mem_pool(torch.cuda.MemPool()):
        empty(900 * MIB)
    assert tessalloc.stats()["ooms"] == 0
    with pytest.raises(torch.OutOfMemoryError, match="needed plain memory"):
        empty(1100 * MIB)
    assert tessalloc.stats()["ooms"] == 1


def test_threads_share_the_plain_cache_under_pressure():
    def work(size):
        for step in range(20):
            empty((size + 2 * step) * MIB)
        done.append(size)

    switch_expandable(False)
    done = []
    threads = [threading.Thread(target=work, args=(size,)) for size in (150, 170, 190)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(done) == 3


def test_to_pytorch_it_is_the_default_pool():
    torch.cuda.memory._record_memory_history()
    switch_expandable(False)
    tensor = empty(12 * MIB)
    snapshot = torch.cuda.memory._snapshot()
    (segment,) = snapshot["segments"]
    assert (segment["segment_pool_id"], segment["is_expandable"]) == ((0, 0), False)
    assert {entry.get("pool_id", (0, 0)) for entry in snapshot["device_traces"][0]} == {(0, 0)}
    assert torch.cuda.memory_allocated() == tensor.numel()
    assert not torch.cuda.memory_stats_as_nested_dict().get("reserved_bytes_by_private_pools")


def test_a_shared_graph_pool_holds_both_kinds_for_as_long_as_its_graphs_live():
    def clone_when_plain_segments_waste_much():
        for mib in (150, 160, 170, 180):
            empty(mib * MIB)
        return empty(300 * MIB)[: len(source)].copy_(source)

    source = pattern(8 * MIB, 1).cuda()
    first, mapped = capture(clone_when_plain_segments_waste_much)
    switch_expandable(False)
    second, plain = capture(lambda: mapped.clone().clone(), pool=first.pool())
    switch_expandable(True)
    assert (is_plain(mapped), is_plain(plain)) == (False, True)
    segments = torch.cuda.memory_snapshot(first.pool())
    assert {segment["is_expandable"] for segment in segments} == {True, False}
    assert {segment["segment_pool_id"] for segment in segments} == {first.pool()}

    first.replay()
    del first
    torch.cuda.empty_cache()
    churn()
    switch_expandable(False)
    bystanders = [pattern(8 * MIB, 9).cuda() for _ in range(4)]
    second.replay()
    assert holds(plain, 1) and all(holds(tensor, 9) for tensor in bystanders)
    second = source = mapped = plain = bystanders = None
    assert len(fill_device(100 * MIB)) == 10


def test_a_checkpoint_restores_blocks_of_both_kinds():
    source = empty(4 * MIB)
    graph, mapped = capture(source.clone)
    switch_expandable(False)
    later, plain = capture(source.clone, pool=graph.pool())
    addresses = {mapped.data_ptr(), plain.data_ptr()}
    checkpoint = torch._C._cuda_getCheckpointState(0, graph.pool())
    del mapped, plain
    torch._C._cuda_setCheckpointPoolState(0, checkpoint, [], [])
    assert torch._C._cuda_checkPoolLiveAllocations(0, later.pool(), addresses)
    for address in addresses:
        torch._C._cuda_cudaCachingAllocator_raw_delete(address)


def test_a_mem_pool_keeps_serving_its_own_requests():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        address = empty(12 * MIB).data_ptr()
        switch_expandable(False)
        assert empty(12 * MIB).data_ptr() == address


@since("2.13")
@pytest.mark.parametrize("was_on", [True, False])
def test_storage_comes_back_at_its_address_after_a_switch(was_on):
    switch_expandable(was_on)
    storage = empty(12 * MIB).untyped_storage()
    address = storage.data_ptr()
    storage.resize_(0)
    switch_expandable(not was_on)
    storage._resize_with_addr_(12 * MIB, address)
    assert storage.data_ptr() == address
