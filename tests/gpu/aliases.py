"""One page at two addresses, used in each of the ways that the allocator relies on."""

import json

import driver
import torch

SIZE = 20 << 20
ROUNDS = 100

handle, base = driver.create(SIZE), driver.reserve(2 * SIZE)
side, main = torch.cuda.Stream(), torch.cuda.current_stream()


def open_view(address):
    driver.map_at(address, SIZE, handle)
    driver.set_access(address, SIZE)
    return driver.words_at(address, SIZE)


def differing(view, value):
    return (view != value).sum()


wrong = {}
first = open_view(base)
driver.keep_busy(100)
first.fill_(7)
second = open_view(base + SIZE)
wrong["mapped under pending work"] = differing(second, 7)

counts = []
for value in range(ROUNDS):
    written, read = (first, second) if value % 2 else (second, first)
    read.fill_(-1)  # a late write through the old address must not win
    written.fill_(value)
    counts += [differing(written, value), differing(read, value)]
wrong["one stream"] = sum(counts)

counts = []
for value in range(ROUNDS):
    driver.keep_busy(1)
    first.fill_(-1)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        second.fill_(value)
    main.wait_stream(side)
    counts.append(differing(second, value))
wrong["behind an event"] = sum(counts)

torch.cuda.synchronize()
driver.keep_busy(100)
second.fill_(9)
driver.unmap(base, SIZE)
wrong["other alias unmapped under pending work"] = differing(second, 9)

print(json.dumps({case: int(count) for case, count in wrong.items()}))
