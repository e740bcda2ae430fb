"""Other libraries' captures, the ways in which a capture ends, and what libraries expect of a
graph's memory. Prints whether each claim holds."""

import gc
import json
import threading
import time

import driver
import torch

MIB = 1 << 20


def block(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")


def reserved_after_emptying():
    torch.cuda.synchronize()
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def eventually(holds):
    """The driver tells of a graph's end on a thread of its own."""
    deadline = time.monotonic() + 5
    while not holds() and time.monotonic() < deadline:
        time.sleep(0.01)
    return holds()


def foreign_graph():
    before, stream = reserved_after_emptying(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        block(64).zero_()  # so that the capture's request would hit the cache
        earlier = block(32)
        torch.cuda.synchronize()
        driver.begin_capture(stream.cuda_stream)
        used = [block(64).zero_().data_ptr(), earlier.zero_().data_ptr()]
        del earlier
        graph = driver.end_capture(stream.cuda_stream)
        torch.cuda.synchronize()
        later = [block(32) for _ in range(6)]
    is_apart = all(abs(each.data_ptr() - address) >= 32 * MIB for each in later for address in used)
    del later
    is_kept = reserved_after_emptying() >= before + 96 * MIB
    driver.destroy_graph(graph)
    return {
        "no tensor lies on a foreign graph's memory": is_apart and is_kept,
        "which goes with the graph": eventually(lambda: reserved_after_emptying() <= before),
    }


def still_remaps():
    """Pages would not move to another stream, if a capture were taken to be under way."""
    before = reserved_after_emptying()
    block(300).zero_()
    for _ in range(3):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            block(300).zero_()
    return torch.cuda.memory_reserved() < before + 400 * MIB


def end_on_another_thread(stream):
    def end():
        torch.cuda.set_device(0)
        driver.try_to_end_capture(stream)

    thread = threading.Thread(target=end)
    thread.start()
    thread.join()


def segments_of(pool):
    return [each for each in torch.cuda.memory_snapshot() if each["segment_pool_id"] == pool]


def graph_pool():
    """As test_allocate_in_thread_to_pool and its neighbour in PyTorch's test_cuda.py count."""
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    with torch.cuda.graph(graph, pool=pool):
        torch.empty(4, device="cuda").zero_()
        buffers = [block(20).zero_() for _ in range(3)] + [block(2).zero_()]
    sizes = sorted(each["total_size"] // MIB for each in segments_of(pool))
    is_shareable = all(driver.has_ipc_handle(each.data_ptr()) for each in buffers)
    del graph, buffers
    reserved_after_emptying()
    return {
        "a graph's buffers have IPC handles": is_shareable,
        "its pool has PyTorch's segments": sizes == [2, 20, 20, 20, 20],
        "and leaves none": not segments_of(pool),
    }


found = foreign_graph() | graph_pool()
for name, end in (("error 908", end_on_another_thread), ("cuStreamDestroy", driver.destroy_stream)):
    end(driver.begin_capture())
    found[f"a capture is over after {name}"] = still_remaps()
print(json.dumps(found))
