import copy
import gc
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conftest import run
from programs import succeeded
from tessalloc import SharedList, TessallocError, _core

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


def test_it_goes_with_its_last_reference_unless_a_pickle_may_need_it():
    gc.collect()
    before = packs_held(), psutil.Process().num_fds()
    with pytest.raises(TypeError, match="record 1 cannot be pickled"):
        SharedList([1, lambda: 2])
    assert copy.deepcopy(SharedList(range(3))) == [0, 1, 2]
    pickled = pickle.dumps(SharedList(range(100_000)))
    assert len(pickled) < 400
    assert pickle.loads(pickled)[-1] == 99_999
    pickle.loads(pickled).release_pickles()
    gc.collect()
    assert (packs_held(), psutil.Process().num_fds()) == before
    with pytest.raises(TessallocError, match=r"gone.*list\(shared\)"):
        pickle.loads(pickled)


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


def test_a_pickle_outlives_its_writer_while_anyone_holds_the_list():
    context = multiprocessing.get_context("fork")
    here, there = context.Pipe()
    shared = SharedList("abc")
    writer = context.Process(target=lambda: there.send_bytes(pickle.dumps(shared)))
    writer.start()
    pickled = here.recv_bytes()
    writer.join()
    reader = "import pickle, sys; print(*pickle.load(sys.stdin.buffer))"
    assert run(sys.executable, "-c", reader, input=pickled, text=False).stdout == b"a b c\n"


def test_it_streams_and_leaves_nothing_behind_a_kill(script):
    job = script("""
        import tessalloc, time
        shared = tessalloc.SharedList(bytes(10_000) for _ in range(10_000))
        print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0], flush=True)
        time.sleep(60)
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

    monkeypatch.setattr(_core, "host_limits", lambda: [_core.HostLimit(100 * MIB, written, 0)])
    with pytest.raises(MemoryError, match="51 of 100 MiB"):
        SharedList(records())


RANK = """
    import os, sys, time, pathlib, multiprocessing, tessalloc

    def build():
        pathlib.Path(f"built-{os.getpid()}").touch()
        if not os.fork():  # such as a pool's worker, which must not keep the others waiting
            os.closerange(0, 3)
            time.sleep(5)
            os._exit(0)
        while pathlib.Path("hold").exists():
            time.sleep(0.02)
        return [1 // int(os.environ.get("DIVISOR", 1)), os.getpid()]

    def main():
        print(tessalloc.SharedList.once("a key/../", build)[1], flush=True)

    if __name__ == "__main__":
        main()
        sys.stdin.read()
"""


@pytest.fixture
def ranks(script, tmp_path):
    path, started = script(RANK), []

    def start(*arguments, **variables):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        variables = os.environ | {name: str(value) for name, value in variables.items()}
        command = [sys.executable, path, *arguments]
        started.append(subprocess.Popen(command, env=variables, cwd=tmp_path, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def builder_of(process):
    return int(process.stdout.readline() or process.stderr.read())


def wait_until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def wait_for_a_caller(builder):
    def entries():
        lines = Path("/proc/net/unix").read_text().splitlines()
        return [line.split()[4] for line in lines if line.endswith(name[1:])]

    name = next(c.laddr for c in psutil.Process(builder.pid).net_connections("unix") if c.laddr)
    wait_until(lambda: entries().count(f"{socket.SOCK_SEQPACKET:04}") > 1)


def test_the_ranks_of_a_job_share_a_build_and_other_jobs_do_not(ranks):
    job = [ranks(f"--rank={rank}", RANK=rank, MASTER_PORT=1) for rank in range(3)]
    others = [ranks(RANK=0, MASTER_PORT=2), ranks("--fold=1"), ranks("--fold=2")]
    others += [ranks(f"--fold={fold}", SLURM_PROCID=0, SLURM_JOB_ID=5) for fold in (1, 2)]
    (builder,) = {builder_of(rank) for rank in job}
    assert builder_of(ranks(RANK=3, MASTER_PORT=1)) == builder
    assert [builder_of(other) for other in others] == [other.pid for other in others]
    named = [ranks(str(index), TESSALLOC_JOB=f"job of {os.getpid()}") for index in range(2)]
    assert len({builder_of(rank) for rank in named}) == 1


def test_a_command_that_is_run_again_builds_again(ranks):
    old = ranks()
    assert builder_of(old) == old.pid
    time.sleep(0.6)
    new = ranks()
    assert builder_of(new) == new.pid


@pytest.mark.parametrize(("fate", "message"), [("kill", "died"), ("raise", "ZeroDivisionError")])
def test_those_who_wait_learn_what_became_of_the_builder(ranks, tmp_path, fate, message):
    (tmp_path / "hold").touch()
    builder = ranks(RANK=0, DIVISOR=0)
    wait_until((tmp_path / f"built-{builder.pid}").exists)
    waiter = ranks(RANK=1)
    wait_for_a_caller(builder)
    if fate == "kill":
        builder.send_signal(signal.SIGKILL)
    else:
        (tmp_path / "hold").unlink()
    error = waiter.communicate(timeout=4)[1]
    assert f"process {builder.pid}, which was building" in error and message in error


def test_a_builder_that_ends_after_its_build_has_not_failed(ranks):
    builder = ranks(RANK=0)
    assert builder_of(builder) == builder.pid
    builder.send_signal(signal.SIGSTOP)  # as deaf as an interpreter that is shutting down
    late = ranks(RANK=1)
    wait_for_a_caller(builder)
    builder.kill()
    assert builder_of(late) == late.pid


@pytest.mark.parametrize("launcher", ["torchrun", "multiprocessing", "first rank"])
def test_each_launcher_builds_once(script, tmp_path, launcher):
    script(RANK, "rank.py")
    both = script("""
        import multiprocessing, os, subprocess, sys, time, rank

        def work():
            rank.main()
            while len(open("out").readlines()) < 2:
                time.sleep(0.02)

        if __name__ == "__main__":
            if sys.argv[1:] == ["multiprocessing"]:
                for _ in range(2):
                    multiprocessing.get_context("spawn").Process(target=work).start()
            elif sys.argv[1:] == ["first rank"]:
                rank.main()
                os.environ.update(LOCAL_RANK="1", MASTER_PORT="7")
                subprocess.run([sys.executable, __file__])
            else:
                work()
    """)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    prefix = [*torchrun, "--nproc-per-node=2"] if launcher == "torchrun" else []
    with (tmp_path / "out").open("a") as out:
        command = [sys.executable, *prefix, both, launcher]
        subprocess.run(command, stdout=out, cwd=tmp_path, check=True, timeout=120)
    assert len(list(tmp_path.glob("built-*"))) == 1


def test_a_build_may_not_ask_for_itself_and_may_be_tried_again():
    with pytest.raises(TessallocError, match="its own build"):
        SharedList.once("loop", lambda: SharedList.once("loop", list))
    assert SharedList.once("loop", lambda: [1]) == SharedList.once("loop", list) == [1]
