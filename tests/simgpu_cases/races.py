"""Planted races under the stock allocator are reported, and their correct twins are not."""

import ctypes
import sys

import torch
from torch import nn

import simgpu
from simgpu_cases import run_all, violations

DEFAULT = "the default stream of device 0"


def new_stream():
    torch.cuda.synchronize()
    stream = torch.cuda.Stream()
    return stream, f"stream {stream.cuda_stream:#x}"


def ones(*shape):
    made = torch.ones(shape, device="cuda")
    torch.cuda.synchronize()
    return made


def reported(text):
    found = violations()
    assert text in found, found


def check_a_missing_wait_stream_under_each_schedule():
    side, name = new_stream()
    for seed in range(20, 0, -1):
        simgpu.controls().simgpu_lag(seed)
        for waits in (True, False):
            x = ones(8).mul_(2)
            if waits:
                side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                x.sum()
            if waits:
                assert violations() == ""
        reported(f"aten::sum reads on {name} what aten::mul_ writes on {DEFAULT}")


def check_a_missing_record_stream():
    for records in (True, False):
        side, name = new_stream()
        torch.cuda.empty_cache()
        with torch.cuda.stream(side):
            batch = torch.ones(1 << 20, device="cuda")
        torch.cuda.current_stream().wait_stream(side)
        batch.relu()
        if records:
            batch.record_stream(torch.cuda.current_stream())
        del batch
        with torch.cuda.stream(side):
            torch.arange(1 << 20, dtype=torch.float, device="cuda")
        if records:
            assert violations() == ""
    found = violations()
    assert f"aten::arange writes on {name} what aten::" in found and f"reads on {DEFAULT}" in found


def check_an_unmapping_under_a_pending_operator():
    driver, size = ctypes.CDLL(None), ctypes.c_size_t(2 << 20)
    base, handle = ctypes.c_uint64(), ctypes.c_uint64()
    driver.cuMemAddressReserve(ctypes.byref(base), size, None, None, None)
    pinned_on_device_0 = (ctypes.c_int * 8)(1, 0, 1, 0)
    assert driver.cuMemCreate(ctypes.byref(handle), size, pinned_on_device_0, None) == 0
    storage = torch._C._construct_storage_from_data_pointer(base.value, torch.device("cuda:0"), 64)
    for waits in (True, False):
        driver.cuMemMap(base, size, None, handle, None)
        driver.cuMemSetAccess(base, size, (ctypes.c_int * 3)(1, 0, 3), ctypes.c_size_t(1))
        ones(0).set_(storage).sum()
        if waits:
            torch.cuda.synchronize()
        driver.cuMemUnmap(base, size)
        if waits:
            assert violations() == ""
    reported(f"cuMemUnmap took memory from under pending work: aten::sum reads on {DEFAULT}")


def check_the_backward_pass_is_seen():
    side, _ = new_stream()
    x = ones(8).requires_grad_()
    loss = x.tanh().sum()
    torch.cuda.synchronize()
    loss.backward()
    with torch.cuda.stream(side):
        x.grad.sum()
    reported(f"aten::tanh_backward writes on {DEFAULT}")


def check_foreach_and_fused_optimizers_are_seen():
    for kind, operator in (("foreach", "_foreach_"), ("fused", "_fused_adam_")):
        side, name = new_stream()
        weight = ones(8).requires_grad_()
        weight.grad = ones(8)
        torch.optim.Adam([weight], **{kind: True}).step()
        with torch.cuda.stream(side):
            weight.grad.sum()
            assert violations() == ""
            weight.grad.zero_()
        reported(f"writes on {name} what aten::{operator}")


def check_running_statistics_are_written():
    side, _ = new_stream()
    norm = nn.BatchNorm1d(4).cuda()
    norm(ones(3, 4))
    with torch.cuda.stream(side):
        norm.running_mean.sum()
    reported("batch_norm writes")


def check_a_kernels_temporaries_are_seen():
    side, name = new_stream()
    x, result = ones(1000, 1000), ones(1000, 1000)
    torch.cuda.empty_cache()
    freed = ones(1000, 1000)
    with torch.cuda.stream(side):
        freed.sum()
    del freed
    torch.cumsum(x.T, 0, out=result)  # which makes a contiguous copy
    reported(f"aten::cumsum writes on {DEFAULT} what aten::sum reads on {name}")


def check_the_workspace_of_cublas_is_seen():
    side, name = new_stream()
    x = ones(8, 8)
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    freed = ones(16 << 20)
    with torch.cuda.stream(side):
        freed.sum()
    del freed
    x.mm(x)
    reported(f"aten::mm writes on {DEFAULT} what aten::sum reads on {name}")


def check_interleaved_views_do_not_conflict():
    for ours, apart, overlapping in (
        (lambda x: x[:, ::2], lambda x: x[:, 1::2], lambda x: x[:, 1::3]),
        (lambda x: x[:, :4], lambda x: x.T[4:], lambda x: x[7, 3].expand(1)),
        (lambda x: x.diagonal(), lambda x: x.diagonal(1), lambda x: x[5]),
    ):
        side, _ = new_stream()
        x = ones(8, 8)
        ours(x).neg_()
        with torch.cuda.stream(side):
            apart(x).neg_()
            assert violations() == ""
            overlapping(x).neg_()
        reported("aten::neg_ writes")


def check_reading_a_value_waits_for_its_stream_alone():
    for read in (lambda x: x[0].item(), torch.Tensor.cpu, torch.nonzero, lambda x: x.equal(-x)):
        side, _ = new_stream()
        x, ours, theirs = ones(8), ones(8), ones(8)
        ours.neg_()
        with torch.cuda.stream(side):
            theirs.neg_()
        read(x)
        with torch.cuda.stream(side):
            ours.neg_()
        assert violations() == ""
        theirs.neg_()
        reported("aten::neg_ writes")


def check_pinned_memory_must_outlast_its_copy():
    for waits in (True, False):
        staging = torch.ones(8).pin_memory()
        staging.cuda(non_blocking=True)
        if waits:
            torch.cuda.synchronize()
        staging.zero_()
        torch.cuda.synchronize()
        if waits:
            assert violations() == ""
    reported("changed or freed pinned memory")


def check_pinned_memory_may_be_copied_back_into():
    staging = torch.ones(8).pin_memory()
    staging.copy_(staging.cuda(non_blocking=True) + 1, non_blocking=True)
    torch.cuda.synchronize()
    assert staging.tolist() == [2] * 8


def check_a_stuck_stream_holds_up_no_other():
    side, _ = new_stream()
    x, handle = ones(8), ctypes.c_void_p(side.cuda_stream)
    simgpu.controls().simgpu_set_stuck(0, handle, 1)
    with torch.cuda.stream(side):
        x.neg_()
    assert torch.ones(8, device="cuda").nonzero().numel() == 8
    assert not any(side.query() for _ in range(100))
    simgpu.controls().simgpu_set_stuck(0, handle, 0)
    assert any(side.query() for _ in range(100))


def check_parallel_branches_of_a_graph():
    side, name = new_stream()
    x = ones(8)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        side.wait_stream(torch.cuda.current_stream())
        x.neg_()
        with torch.cuda.stream(side):
            x.sum()
        torch.cuda.current_stream().wait_stream(side)
    reported(f"parallel branch of a graph: aten::sum reads on {name} what aten::neg_ writes")


if __name__ == "__main__":
    run_all(globals(), sys.argv[1])
