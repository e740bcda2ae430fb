"""An optimizer's state beside graphs, compiled steps and other threads, and the driver's own room
on a card that offloading has filled. Prints whether each claim holds."""

import contextlib
import gc
import json
import threading
import time

import driver
import torch

import simgpu
import tessalloc

MIB = 1 << 20
SIZE = 32 * MIB


@contextlib.contextmanager
def room_for(size):
    gc.collect()
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + size
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def push_out():
    with contextlib.suppress(torch.OutOfMemoryError):
        torch.empty(SIZE, dtype=torch.uint8, device="cuda").zero_()


def evaluate():
    with room_for(SIZE // 4):
        push_out()
    return tessalloc.stats()["offloaded_bytes"] > 0


def stepped_once():
    """The momentum is 1, and then 1.5, 1.75 and so on."""
    weight = torch.zeros(SIZE // 4, device="cuda", requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimizer = torch.optim.SGD([weight], 0.1, momentum=0.5, fused=True)
    optimizer.step()
    return optimizer


def momentum(optimizer):
    return next(iter(optimizer.state.values()))["momentum_buffer"]


def has_momentum(optimizer, value):
    return bool((momentum(optimizer).cpu() == value).all())


def copies_work():
    """PyTorch names a direction for them that does not fit a host address."""
    optimizer = stepped_once()
    is_parked = evaluate()
    momentum(optimizer).copy_(torch.full((SIZE // 4,), 2.0))
    copy = momentum(optimizer).clone()
    momentum(optimizer).copy_(copy + 1)
    return is_parked and has_momentum(optimizer, 3)


def stays_for_a_graph():
    old = stepped_once()
    new = torch.optim.SGD(old.param_groups[0]["params"], 0.1, momentum=0.5, fused=True)
    new.load_state_dict(old.state_dict())
    del old
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        new.step()
    graph.replay()
    is_parked = evaluate()
    graph.replay()
    return not is_parked and has_momentum(new, 1.75)


def returns_for_a_compiled_step():
    optimizer = stepped_once()
    was_parked = evaluate()
    torch.compile(lambda: optimizer.step(), backend="eager")()
    return was_parked and not evaluate() and has_momentum(optimizer, 1.5)


def survives_another_threads_backward_pass():
    class NeedsRoom(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x + 1)

        @staticmethod
        def backward(_, gradient):
            if not simgpu.active():
                driver.keep_busy(1000)  # behind which a copy would wait
            asking.set()
            push_out()
            return gradient

    optimizer, asking = stepped_once(), threading.Event()
    loss = NeedsRoom.apply(torch.zeros((), device="cuda", requires_grad=True))
    with room_for(SIZE // 4):
        (thread := threading.Thread(target=loss.backward)).start()
        asking.wait()
        time.sleep(0.3)
        optimizer.step()
        thread.join()
    return has_momentum(optimizer, 1.5)


def leaves_the_driver_room():
    """On a card that is really full, cuBLAS makes its first handle and kernels are first loaded."""
    torch.cuda.empty_cache()
    others = driver.allocate(driver.free_bytes() - 2 * 1024 * MIB)
    with tessalloc.configure(spill="auto"):
        weights = [torch.empty(64 * MIB, dtype=torch.uint8, device="cuda") for _ in range(34)]
        square = torch.ones(64, 64, device="cuda")
        result = (square @ square).erfinv().cumsum(0).isnan().all().item()
    del weights
    driver.free(others)
    return result


claims = (
    leaves_the_driver_room,  # first, while cuBLAS has not started
    copies_work,
    stays_for_a_graph,
    returns_for_a_compiled_step,
    survives_another_threads_backward_pass,
)
print(json.dumps({claim.__name__.replace("_", " "): claim() for claim in claims}))
