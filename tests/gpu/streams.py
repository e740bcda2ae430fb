"""The rule for streams: a delayed reader that never calls record_stream, a stream that stays busy
while epochs end, and another library's capture. Prints whether each claim holds."""

import contextlib
import json

import driver
import torch

import simgpu
import tessalloc

MIB = 1 << 20
LIMIT = 1024 * MIB
torch.cuda.set_per_process_memory_fraction(LIMIT / torch.cuda.mem_get_info()[1])
owner, reader, other = (torch.cuda.Stream() for _ in range(3))


def filled(size, value, stream):
    with torch.cuda.stream(stream):
        return torch.empty(size // 4, dtype=torch.int32, device="cuda").fill_(value)


def start_afresh():
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    if simgpu.active():
        simgpu.controls().simgpu_hold_work(1)


def end_epochs():
    for _ in range(4):
        tessalloc.step_end()
        tessalloc.epoch_end()


def read_late(size, meanwhile):
    """Whether the reader saw the right words, and whether it was still busy after `meanwhile`."""
    start_afresh()
    sample = filled(4096, 0, reader)
    tensor = filled(size, 7, owner)
    owner.synchronize()
    with torch.cuda.stream(reader):
        if not simgpu.active():
            driver.keep_busy(1000)
        sample.copy_(tensor[:: len(tensor) // len(sample)][: len(sample)])
    del tensor
    meanwhile()
    was_busy = not reader.query()
    torch.cuda.synchronize()
    return bool((sample.cpu() == 7).all()), was_busy


def ask_again(size, times=3):
    return lambda: [filled(size, -1, other) for _ in range(times)]


def survives_a_foreign_capture():
    start_afresh()
    filled(64 * MIB, 0, other)
    torch.cuda.synchronize()
    capturing = driver.begin_capture()
    for size in (8, 100, 8, 300):
        for stream in (owner, other):
            with torch.cuda.stream(stream):
                torch.empty(size * MIB, dtype=torch.uint8, device="cuda")
        end_epochs()
    with contextlib.suppress(RuntimeError):
        driver.end_capture(capturing)
        return True
    return False


read_late(MIB, ask_again(MIB))  # loads the kernels, which may wait for the device
tessalloc.step_end()  # so that what follows is no claim of the job's start
found = {}
for size in (16 << 10, MIB // 2, 64 * MIB):
    found[f"{size} B stay with a busy reader"] = read_late(size, ask_again(size))[0]
before = torch.cuda.memory_reserved()
filled(256 * MIB, 0, torch.cuda.Stream())
found["they are shared afterwards"] = torch.cuda.memory_reserved() - before < 64 * MIB
found["a full device waits for it"] = read_late(600 * MIB, ask_again(600 * MIB, 1)) == (True, False)
found["empty_cache does too"] = read_late(64 * MIB, torch.cuda.empty_cache) == (True, False)
found["epochs end beside a busy stream"] = read_late(600 * MIB, end_epochs) == (True, True)
tessalloc.step_end()
found["their release follows"] = torch.cuda.memory_reserved() < 100 * MIB
found["another library's capture survives"] = survives_a_foreign_capture()
print(json.dumps(found))
