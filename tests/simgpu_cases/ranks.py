"""NCCL on two ranks, under torchrun."""

import os
import sys

import torch
import torch.distributed as dist

from simgpu_cases import run_all, violations

RANK = int(os.environ.get("RANK", 0))


def of_rank(rank, dtype=torch.float):
    numbers = torch.randn(512, generator=torch.Generator().manual_seed(rank))
    scales = torch.logspace(-8, 4.5, 512) if dtype.is_floating_point else 100
    return (numbers * scales).to(dtype)


def store():
    return dist.distributed_c10d._get_default_store()


def same(found, expected):
    torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def check_reductions_in_each_type():
    operations = {"SUM": torch.add, "PRODUCT": torch.mul, "MAX": torch.max, "MIN": torch.min}
    floats = (torch.half, torch.bfloat16, torch.float, torch.double)
    for dtype in (*floats, torch.int8, torch.int32, torch.int64):
        average = {"AVG": lambda a, b: ((a.double() + b.double()) / 2).to(a.dtype)}
        for name, combine in (operations | (average if dtype in floats else {})).items():
            mine = of_rank(RANK, dtype).cuda()
            dist.all_reduce(mine, getattr(dist.ReduceOp, name))
            same(mine, combine(of_rank(0, dtype), of_rank(1, dtype)))


def check_each_rank_gets_its_part():
    mine, both = of_rank(RANK).cuda(), torch.stack([of_rank(0), of_rank(1)])
    dist.all_gather_into_tensor(gathered := mine.new_empty(1024), mine)
    same(gathered, both.flatten())
    dist.reduce_scatter_tensor(part := mine.new_empty(256), mine)
    same(part, both.sum(0).chunk(2)[RANK])
    dist.all_to_all_single(swapped := torch.empty_like(mine), mine)
    same(swapped, both.chunk(2, 1)[RANK].flatten())
    dist.reduce(total := mine.clone(), 1)
    same(total, both.sum(0) if RANK == 1 else both[0])
    dist.broadcast(mine, 1)
    same(mine, both[1])


def check_a_sum_with_a_factor():
    mine = of_rank(RANK).cuda()
    dist.all_reduce(mine, dist._make_nccl_premul_sum(0.25))
    same(mine, of_rank(0) / 4 + of_rank(1) / 4)


def check_smaller_groups_and_objects():
    for ranks in ([1], [0, 1]):
        group = dist.split_group(split_ranks=[ranks])
        if RANK in ranks:
            dist.all_gather_object(everyone := [None] * len(ranks), "x" * RANK, group)
            assert everyone == ["x" * rank for rank in ranks]
        dist.barrier()


def check_a_collective_is_pending_on_nccls_stream():
    for waits in (True, False):
        mine = of_rank(RANK).cuda()
        work = dist.all_reduce(mine, async_op=True) if RANK == 0 else None
        if RANK == 0:
            if waits:
                work.wait()
            else:
                mine.neg_()  # before the other rank has taken part
            store().set(f"posted {waits}", "")
        else:
            store().wait([f"posted {waits}"])
            dist.all_reduce(mine)
        torch.cuda.synchronize()
        found = violations()
        assert ("what ncclAllReduce writes on stream 0x" in found) == (RANK == 0 and not waits)


def check_a_posted_receive_blocks_only_its_stream():
    inbox = torch.zeros(512, device="cuda")
    if RANK == 0:
        work = dist.irecv(inbox, 1)
        assert torch.ones(4, device="cuda").sum().item() == 4
        assert not any(work.is_completed() for _ in range(100))
        store().set("receiving", "")
        work.wait()
        same(inbox * 2, of_rank(1) * 2)
    else:
        store().wait(["receiving"])
        dist.send(of_rank(1).cuda(), 0)


if __name__ == "__main__":
    torch.cuda.set_device(RANK)
    dist.init_process_group("nccl", device_id=torch.device("cuda", RANK))
    run_all(globals(), sys.argv[1])
    dist.destroy_process_group()
