import ctypes
import threading

import pytest
import torch

import tessalloc
from helpers import MIB, empty, gpu, pattern, since


def test_the_backend_has_our_name():
    assert torch.cuda.get_allocator_backend() == "tessalloc"


def test_statistics_and_their_resets():
    small, large = empty(1000), empty(5 * MIB)
    assert torch.cuda.memory_allocated() == 5 * MIB + 1024
    assert torch.cuda.memory_reserved() == gpu.simgpu_used(0) == 8 * MIB
    del large
    stats = torch.cuda.memory_stats()
    assert stats["requested_bytes.small_pool.current"] == small.numel()
    assert stats["allocated_bytes.large_pool.peak"] == 5 * MIB
    assert (stats["allocation.all.allocated"], stats["allocation.all.freed"]) == (2, 1)
    assert torch.cuda.max_memory_allocated() == 5 * MIB + 1024

    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    assert torch.cuda.max_memory_allocated() == 1024
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == 0
    assert tessalloc.stats()["live_bytes"] == 1000
    with pytest.raises(RuntimeError, match="Invalid device argument"):
        torch.cuda.memory_stats(2)


def test_memory_summary_shows_our_figures():
    kept = empty(3 * MIB)
    line = next(row for row in torch.cuda.memory_summary().splitlines() if "Allocated mem" in row)
    assert f"{kept.numel() >> 10} KiB" in line


def test_torch_accelerator_sees_the_same_allocator():
    kept = empty(4 * MIB)
    empty(40 * MIB)
    assert torch.accelerator.memory_allocated() == kept.numel()
    assert torch.accelerator.max_memory_allocated() == 44 * MIB
    torch.accelerator.empty_cache()
    assert torch.accelerator.memory_reserved() == gpu.simgpu_used(0) == 4 * MIB
    assert torch.accelerator.get_memory_info() == (1020 * MIB, 1024 * MIB)
    torch.accelerator.reset_peak_memory_stats()
    assert torch.accelerator.max_memory_reserved() == 4 * MIB


def test_an_oom_is_catchable_observed_and_silent(capfd):
    observed = []
    torch._C._cuda_attach_out_of_memory_observer(lambda *arguments: observed.append(arguments))
    kept = empty(600 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory. Tried to allocate 500"):
        empty(500 * MIB)
    assert observed == [(0, 500 * MIB, 1024 * MIB, 424 * MIB)]
    assert torch.cuda.memory_stats()["num_ooms"] == 1
    del kept
    assert empty(1024 * MIB).is_cuda
    assert capfd.readouterr() == ("", "")


def test_the_memory_fraction():
    torch.cuda.set_per_process_memory_fraction(0.25)
    assert torch.cuda.get_per_process_memory_fraction() == 0.25
    assert torch.cuda.get_per_process_memory_fraction(1) == 1.0
    kept = empty(256 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match=r"256\.00 MiB allowed"):
        empty(1)
    assert empty(512 * MIB, device=1).numel() > kept.numel()


@since("2.12")
def test_pytorchs_rejection_settings_apply_at_once():
    configure = torch._C._accelerator_setAllocatorSettings
    configure("throw_on_cudamalloc_oom:True,per_process_memory_fraction:0.25")
    with pytest.raises(torch.OutOfMemoryError):
        empty(300 * MIB)
    configure("throw_on_cudamalloc_oom:False,per_process_memory_fraction:1.0")
    assert empty(300 * MIB).is_cuda
    assert torch.cuda.memory_stats()["num_oom_rejections"] == 1


def test_contents_survive_remapping():
    tensors = [pattern(8 * MIB, seed).cuda() for seed in range(16)]
    del tensors[::2]
    borrowed = pattern(60 * MIB, 99).cuda()
    assert tessalloc.stats()["remapped_bytes"] >= 60 * MIB
    assert torch.equal(borrowed.cpu(), pattern(60 * MIB, 99))
    for seed, tensor in zip(range(1, 16, 2), tensors, strict=True):
        assert torch.equal(tensor.cpu(), pattern(8 * MIB, seed))


@pytest.mark.parametrize("recorded", [True, False])
def test_record_stream_protects_a_pending_copy(recorded):
    source, copy, side = pattern(2 * MIB, 1).cuda(), empty(2 * MIB), torch.cuda.Stream()
    gpu.simgpu_hold_work(1)
    with torch.cuda.stream(side):
        copy[512:].copy_(source[512:])
    if recorded:
        source[512:].record_stream(side)
    del source
    pattern(2 * MIB, 2).cuda()
    side.synchronize()
    assert torch.equal(copy[512:].cpu(), pattern(2 * MIB, 1)[512:]) == recorded
    assert (gpu.simgpu_take_violations() == b"") == recorded


def test_pool_streams_trade_memory_on_a_full_device():
    gpu.simgpu_hold_work(1)
    calls = (b"cuEventSynchronize", b"cuStreamWaitEvent")
    host_waits, stream_waits = map(gpu.simgpu_calls, calls)
    for _ in range(40):
        with torch.cuda.stream(torch.cuda.Stream()):
            empty(600 * MIB)[:MIB].zero_()
    stats = tessalloc.stats()
    assert (stats["device_syncs"], stats["cache_flushes"]) == (0, 0)
    assert list(map(gpu.simgpu_calls, calls)) == [host_waits + 39, stream_waits]


def test_a_destroyed_external_stream_is_never_touched():
    handle = ctypes.c_void_p()
    gpu.cudaStreamCreate(ctypes.byref(handle))
    gpu.simgpu_hold_work(1)
    with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
        empty(600 * MIB)[:MIB].zero_()
    gpu.cudaStreamDestroy(handle)
    waits = gpu.simgpu_calls(b"cuEventSynchronize")
    empty(600 * MIB)[:MIB].zero_()
    assert gpu.simgpu_calls(b"cuEventSynchronize") == waits + 1


def test_copies_between_devices():
    there = pattern(3 * MIB, 1).to(0).to(1)
    assert torch.cuda.memory_allocated(1) == 3 * MIB
    assert torch.equal(there.to(0).cpu(), pattern(3 * MIB, 1))


def test_raw_allocation():
    pointer = torch.cuda.caching_allocator_alloc(100, stream=torch.cuda.Stream())
    assert (pointer % 512, torch.cuda.memory_allocated()) == (0, 512)
    torch.cuda.caching_allocator_delete(pointer)
    with pytest.raises(RuntimeError, match="invalid device pointer"):
        torch.cuda.caching_allocator_delete(pointer)
    assert empty(0).data_ptr() == 0


def test_a_driver_failure_is_an_exception_and_no_more():
    gpu.simgpu_fail(b"cuMemMap", 3, 1, 999)
    with pytest.raises(RuntimeError, match="cuMemMap failed"):
        empty(64 * MIB)
    assert torch.cuda.memory_reserved() == gpu.simgpu_used(0) == 0
    assert empty(1024 * MIB).is_cuda


def test_threads_allocate_and_free_each_others_tensors():
    handed_over = []

    def work(size):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(300):
                handed_over.append(empty(size))
                handed_over.pop(0)

    threads = [threading.Thread(target=work, args=(1000 << 4 * i,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert torch.cuda.memory_stats()["allocation.all.freed"] == 1200
