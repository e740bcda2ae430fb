import copy
import gc
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
import time
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conftest import run
from programs import succeeded
from tessalloc import SharedList, TessallocError
from tessalloc._native import core

MIB = 1 << 20
values = st.recursive(
    st.none() | st.integers() | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)


def packs_held(pid="self"):
    return Path(f"/proc/{pid}/maps").read_text().count("memfd:tessalloc-")


@given(st.lists(values, max_size=12), st.integers(-14, 14), st.slices(12))
def test_it_reads_like_a_list(records, index, part):
    shared = SharedList(iter(records))
    assert (len(shared), list(shared), shared[part]) == (len(records), records, records[part])
    assert shared == records and list(reversed(shared)) == records[::-1]
    if -len(records) <= index < len(records):
        assert shared[index] == shared[np.int64(index)] == records[index]
    else:
        with pytest.raises(IndexError, match=str(index)):
            shared[index]


def test_large_records_cross_chunks():
    records = [np.full(size, size % 251, np.uint8) for size in (3 * MIB + 1, 0, MIB - 9, 5, MIB)]
    shared = SharedList(records)
    assert all(map(np.array_equal, shared, records))
    assert shared.nbytes < sum(record.nbytes for record in records) + 2000


def test_it_needs_nothing_that_condas_python_lacks(script):
    job = script("""
        import fcntl, os
        for module in (fcntl, os):
            for name in dir(module):
                if any(part in name for part in ("SEAL", "MFD_", "memfd", "pidfd")):
                    delattr(module, name)
        import tessalloc
        print(*tessalloc.SharedList("ab"))
    """)
    assert succeeded(run(sys.executable, job)) == "a b\n"


def test_nothing_can_change_it():
    shared = SharedList([[1]])
    shared[0].append(2)
    assert shared[0] == [1]
    with pytest.raises(TypeError):
        shared[0] = 2
    with pytest.raises(TypeError):
        shared["0"]
    with pytest.raises(PermissionError):
        os.write(shared._pack.descriptor, b"x")
    assert os.fstat(shared._pack.descriptor).st_mode & 0o777 == 0o400


def test_it_goes_with_its_last_reference_unless_a_message_is_unread():
    pickle.loads(ForkingPickler.dumps(SharedList()))  # which opens the socket for receipts
    gc.collect()
    before = packs_held(), psutil.Process().num_fds()
    with pytest.raises(TypeError, match="record 1 cannot be pickled"):
        SharedList([1, lambda: 2])
    assert copy.deepcopy(SharedList(range(3))) == [0, 1, 2]
    assert len(pickle.dumps(SharedList(range(100_000)))) > 100_000
    pickled = ForkingPickler.dumps(SharedList(range(100_000)))
    assert len(pickled) < 400
    assert pickle.loads(pickled)[-1] == 99_999
    never_read = SharedList("a")
    ForkingPickler.dumps(never_read)
    never_read.release_pickles()
    del never_read
    gc.collect()
    assert (packs_held(), psutil.Process().num_fds()) == before
    with pytest.raises(TessallocError, match="gone"):
        pickle.loads(pickled)[0]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_other_processes_read_the_same_pages(script, method):
    job = script(f"""
        import multiprocessing, os, tessalloc

        def inspect(shared, twin=None):
            return os.fstat(shared._pack.descriptor).st_ino, sum(shared)

        def check(shared, twin):
            assert list(shared) == list(twin) == [1, 2]

        if __name__ == "__main__":
            context = multiprocessing.get_context("{method}")
            child = context.Process(target=check, args=[tessalloc.SharedList([1, 2])] * 2)
            child.start()  # and the only reference here is gone
            with context.Pool(1) as pool:
                later = tessalloc.SharedList(range(1000))
                print(pool.apply(inspect, [later]) == inspect(later))
            child.join()
            print(child.exitcode)
    """)
    assert succeeded(run(sys.executable, job)).split() == ["True", "0"]


def test_a_childs_message_outlives_it():
    context = multiprocessing.get_context("fork")
    here, there = context.Pipe()
    writer = context.Process(target=lambda: there.send(SharedList("abc")))
    writer.start()
    writer.join()
    assert here.recv() == ["a", "b", "c"]


def test_a_list_that_a_pool_has_read_is_not_kept():
    gc.collect()
    before, threads = packs_held(), set(threading.enumerate())
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert [pool.apply(sum, [SharedList(range(n))]) for n in range(4)] == [0, 0, 1, 3]
    pool.join()
    deadline = time.monotonic() + 30
    while packs_held() > before:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert set(threading.enumerate()) <= threads


def test_it_streams_and_leaves_nothing_behind_a_kill(script):
    job = script("""
        import signal, tessalloc
        shared = tessalloc.SharedList(bytes(10_000) for _ in range(10_000))
        print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0], flush=True)
        signal.pause()
    """)
    before = set(Path("/dev/shm").iterdir())
    with subprocess.Popen([sys.executable, job], stdout=subprocess.PIPE) as process:
        peak_kib = int(process.stdout.readline())
        files = psutil.Process(process.pid).open_files()
        assert (packs_held(process.pid), set(Path("/dev/shm").iterdir())) == (1, before)
        process.kill()
    assert peak_kib < 50_000
    assert not any(Path(file.path).exists() for file in files)


def test_a_refusal_by_the_kernel_is_an_exception(script):
    job = script("""
        import resource, tessalloc
        resource.setrlimit(resource.RLIMIT_FSIZE, (3 << 20, 3 << 20))
        tessalloc.SharedList(bytes(1000) for _ in range(10_000))
    """)
    assert "MemoryError: no room for a SharedList after 3," in run(sys.executable, job).stderr


def test_it_stops_short_of_a_limit_that_would_kill(monkeypatch):
    written = 0

    def records():
        nonlocal written
        while True:
            written += MIB
            yield bytes(MIB)

    monkeypatch.setattr(core, "host_limits", lambda: [core.HostLimit(100 * MIB, written, 0)])
    with pytest.raises(MemoryError, match="51 of 100 MiB"):
        SharedList(records())
