"""Sends tensors to a spawned process, which checks and changes them while this one moves on."""

import json

import torch
import torch.multiprocessing as mp

MIB = 1 << 20
SIZES = (100, 700, 3 * MIB, 60 * MIB)


def pattern(size, seed):
    return torch.randint(256, (size,), dtype=torch.uint8, generator=torch.manual_seed(seed))


def hold(tensors, seed):
    return all(torch.equal(t.cpu(), pattern(t.numel(), seed)) for t in tensors)


def consume(pipe):
    tensors = pipe.recv()
    arrived = hold(tensors, 1)
    for tensor in tensors:
        tensor.copy_(pattern(tensor.numel(), 2))
    torch.cuda.synchronize()
    pipe.send(arrived)
    pipe.recv()
    survived = hold(tensors, 2)
    del tensors, tensor
    pipe.send(survived)


def produce():
    context = mp.get_context("spawn")
    pipe, other_end = context.Pipe()
    consumer = context.Process(target=consume, args=(other_end,))
    consumer.start()
    other_end.close()
    gaps = [torch.empty(24 * MIB, dtype=torch.uint8, device="cuda") for _ in range(12)][::2]
    tensors = [pattern(size, 1).cuda() for size in SIZES]
    with torch.cuda.use_mem_pool(torch.cuda.MemPool()):
        tensors.append(pattern(2 * MIB, 1).cuda())
    pipe.send(tensors)
    found = {"arrived": pipe.recv(), "changed": hold(tensors, 2)}

    del tensors, gaps
    for size in SIZES * 2:
        pattern(size, 3).cuda()
        torch.cuda.empty_cache()
    pipe.send(None)
    found["outlived_our_reference"] = pipe.recv()
    consumer.join()
    torch.empty(300 * MIB, dtype=torch.uint8, device="cuda")  # a miss collects them
    torch.cuda.empty_cache()
    found["came_back"] = torch.cuda.memory_reserved() == 0 and consumer.exitcode == 0
    print(json.dumps(found))


if __name__ == "__main__":
    produce()
