"""Which processes get one list from SharedList.once, and which must not."""

import array
import contextlib
import functools
import json
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from conftest import cli, run
from programs import succeeded
from tessalloc import SharedList, TessallocError

IS_WINDOWS = sys.platform == "win32"
RANK = """
    import os, sys, time, pathlib, multiprocessing, tessalloc

    if os.name == "nt":  # which has no list of a pipe's callers
        from tessalloc._os import sockets
        send = sockets.send
        sockets.send = lambda *message: (send(*message), pathlib.Path("called").touch())

    def build():
        pathlib.Path(f"built-{os.getpid()}").touch()
        # Such as a pool's worker, which must not keep the others waiting.
        if os.name != "nt" and not os.fork():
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

    def start(*arguments, wrapper=(), **variables):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        variables = os.environ | {name: str(value) for name, value in variables.items()}
        command = [*wrapper, sys.executable, path, *arguments]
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
    def entries(name):
        lines = Path("/proc/net/unix").read_text().splitlines()
        return [line.split()[4] for line in lines if line.endswith(name[1:])]

    if IS_WINDOWS:
        wait_until(Path(psutil.Process(builder.pid).cwd(), "called").exists)
        return
    names = {c.laddr for c in psutil.Process(builder.pid).net_connections("unix") if c.laddr}
    wait_until(
        lambda: any(entries(name).count(f"{socket.SOCK_SEQPACKET:04}") > 1 for name in names)
    )


GROUP = {"WORLD_SIZE": 4, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}
STEP = {"SLURM_JOB_ID": 5, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2}
SHELL = ("cmd", "/c") if IS_WINDOWS else ("sh", "-c", '"$@"; exit', "sh")


def fold(number):
    return {"arguments": [f"--fold={number}"]}


def builders(ranks, *launches):
    """Each starts when the one before it has its list, and all stay alive."""
    return [builder_of(ranks(*each.pop("arguments", ()), **each)) for each in map(dict, launches)]


TOGETHER = {
    "a group": [GROUP | {"RANK": rank, "arguments": [f"gpu{rank}"]} for rank in (1, 0)],
    "local ranks": [GROUP | {"LOCAL_RANK": rank} for rank in (0, 1)],
    "a loop in a shell": [{"RANK": rank, "arguments": [f"--rank={rank}"]} for rank in (0, 1)],
    "wrapped ranks": [GROUP | {"RANK": rank, "wrapper": SHELL} for rank in (0, 1)],
    "a Slurm step": [STEP | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in (0, 1)],
    "Paddle's ranks": [
        {"PADDLE_TRAINER_ID": rank, "PADDLE_TRAINERS_NUM": 2, "PADDLE_MASTER": "a:1"}
        for rank in (0, 1)
    ],
    "one name": [fold(number) | {"TESSALLOC_JOB": f"job of {os.getpid()}"} for number in (0, 1)],
}
APART = {
    "two commands": [fold(0), fold(1)],
    "one command twice": [{}, {}],
    "not distributed": [GROUP | {"LOCAL_RANK": -1}] * 2,
    "one local rank twice": [{"LOCAL_RANK": 0}] * 2,
    "a GPU chosen by local rank": [{"LOCAL_RANK": rank, "MASTER_PORT": 1} for rank in (0, 1)],
    "one rank twice": [GROUP | {"RANK": 1}] * 2,
    "two ports": [GROUP | {"RANK": rank, "MASTER_PORT": rank + 1} for rank in (0, 1)],
    "worlds of one": [GROUP | {"RANK": rank, "WORLD_SIZE": 1} for rank in (0, 1)],
    "numbered commands": [fold(rank) | {"RANK": rank} for rank in (0, 1)],
    "numbered settings": [{"RANK": rank, "FOLD": rank} for rank in (0, 1)],
    "wrapped commands": [GROUP | fold(rank) | {"RANK": rank, "wrapper": SHELL} for rank in (0, 1)],
    "a batch script": [{"SLURM_JOB_ID": 5, "SLURM_PROCID": 0, "SLURM_NTASKS": 2}] * 2,
    "two Slurm steps": [STEP | {"SLURM_PROCID": rank, "SLURM_STEP_ID": rank} for rank in (0, 1)],
    "a step of folds": [STEP | fold(rank) | {"SLURM_PROCID": rank} for rank in (0, 1)],
    "two names": [GROUP | {"RANK": n, "TESSALLOC_JOB": f"{os.getpid()} {n}"} for n in (0, 1)],
}


@pytest.mark.parametrize("launch", TOGETHER)
def test_the_ranks_of_a_job_share_a_build(ranks, launch):
    first, second = builders(ranks, *TOGETHER[launch])
    assert first == second


@pytest.mark.parametrize("launch", APART)
def test_jobs_that_may_be_different_build_their_own(ranks, launch):
    first, second = builders(ranks, *APART[launch])
    assert first != second


def test_the_number_of_a_rank_that_has_ended_is_not_given_to_another_job(ranks):
    first = ranks(RANK=0, **GROUP)
    assert builder_of(first) == first.pid
    second = ranks(RANK=1, **GROUP)
    assert builder_of(second) == first.pid
    second.communicate()
    stranger = ranks(RANK=1, **GROUP)
    assert builder_of(stranger) == stranger.pid


def test_another_job_does_not_wait_for_a_build(ranks, tmp_path):
    (tmp_path / "hold").touch()
    for _ in range(2):
        wait_until((tmp_path / f"built-{ranks(RANK=0, **GROUP).pid}").exists)
    assert len(list(tmp_path.glob("built-*"))) == 2


@pytest.mark.parametrize(("fate", "message"), [("kill", "died"), ("raise", "ZeroDivisionError")])
def test_those_who_wait_learn_what_became_of_the_builder(ranks, tmp_path, fate, message):
    (tmp_path / "hold").touch()
    builder = ranks(RANK=0, DIVISOR=0, **GROUP)
    wait_until((tmp_path / f"built-{builder.pid}").exists)
    waiter = ranks(RANK=1, DIVISOR=0, **GROUP)
    wait_for_a_caller(builder)
    if fate == "kill":
        builder.kill()
    else:
        (tmp_path / "hold").unlink()
    error = waiter.communicate(timeout=60 if IS_WINDOWS else 4)[1]
    assert f"process {builder.pid}, which was building" in error and message in error


def test_a_builder_that_ends_after_its_build_has_not_failed(ranks):
    builder = ranks(RANK=0)
    assert builder_of(builder) == builder.pid
    psutil.Process(builder.pid).suspend()  # as deaf as an interpreter that is shutting down
    late = ranks(RANK=1)
    wait_for_a_caller(builder)
    builder.kill()
    assert builder_of(late) == late.pid


def test_a_child_has_the_list_only_as_a_further_rank_of_its_parents_group(script):
    job = script("""
        import os, subprocess, sys, tessalloc

        print(*tessalloc.SharedList.once("key", lambda: sys.argv[1:]), flush=True)
        if sys.argv[1] == "parent":
            def start(name, **variables):
                subprocess.run([sys.executable, __file__, name], env=os.environ | variables)

            group = {"WORLD_SIZE": "2", "MASTER_PORT": "7"}
            start("plain")
            start("launched", RANK="1", **group)
            os.environ.update(group, LOCAL_RANK="0")  # as Lightning does
            start("second", LOCAL_RANK="1")
            start("inherited")
            start("elsewhere", LOCAL_RANK="1", MASTER_PORT="8")
    """)
    got = succeeded(run(sys.executable, job, "parent")).split()
    assert got == ["parent", "plain", "launched", "parent", "inherited", "elsewhere"]


FOLDS = """
    import concurrent.futures, multiprocessing, sys, tessalloc

    FOLD, builds = None, 0

    def read():
        global builds
        builds += 1
        return [FOLD]

    def fold(number):
        global FOLD
        FOLD, before = number, builds
        first, again = [tessalloc.SharedList.once("train", read)[0] for _ in range(2)]
        return first, again, builds - before

    def side_by_side(number, barrier, results):
        results.put(fold(number))
        barrier.wait()

    def serve(results):
        def one(number):
            return tessalloc.SharedList.once("train", lambda: [number])[0]
        results.put([one(number) for number in range(3)])

    def lists_held(_):
        if sys.platform == "win32":
            return len(tessalloc.shared.pack._open)
        return len([line for line in open("/proc/self/maps") if "memfd:tessalloc" in line])

    if __name__ == "__main__":
        fold("parent")
        context, right = multiprocessing.get_context(sys.argv[1]), [(n, n, 1) for n in range(3)]
        barrier, results = context.Barrier(3), context.SimpleQueue()
        for number in range(3):
            context.Process(target=side_by_side, args=(number, barrier, results)).start()
        assert sorted(results.get() for _ in range(3)) == right
        with context.Pool(1) as pool:
            assert pool.map(fold, range(3), chunksize=3) == right
        with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
            assert list(pool.map(fold, range(3))) == right
            for _ in range(5000):  # until the threads that served them have ended
                if pool.submit(lists_held, 0).result() <= 1:
                    break
            else:
                sys.exit("the lists of finished tasks are still held")
        context.Process(target=serve, args=(results,)).start()
        assert results.get() == [0, 1, 2]
"""


@pytest.mark.parametrize(
    ("method", "inherited"), [("fork", {}), ("spawn", GROUP | {"RANK": 1}), ("forkserver", {})]
)
def test_each_fold_gets_its_own_records(script, method, inherited):
    variables = {name: str(value) for name, value in inherited.items()}
    succeeded(run(sys.executable, script(FOLDS), method, env=variables))


LOADERS = """
    import json, os, sys, multiprocessing, tessalloc, torch
    from torch.utils.data import DataLoader

    def builder(key):
        return tessalloc.SharedList.once(key, lambda: [os.getpid()])[0]

    class Builders:
        def __init__(self, ask):
            self.ask = ask
        def __len__(self):
            return 2
        def __getitem__(self, index):
            return self.ask()

    def through_workers(ask, workers=2, **options):
        loader = DataLoader(Builders(ask), None, num_workers=workers, **options)
        return loader, sorted(set(loader))
"""


def test_each_fold_shares_with_its_own_loader_workers_and_its_own_ranks(script, tmp_path):
    job = script(
        LOADERS
        + """
    import concurrent.futures
    import torch.distributed as dist
    alive = []

    def with_workers(is_built_first):
        own = [builder("key")] if is_built_first else []
        loader, seen = through_workers(lambda: builder("key"), persistent_workers=True)
        alive.append(loader)
        return own + seen

    def rank(fold, number, barrier, results):
        os.environ.update(RANK=str(number), WORLD_SIZE="2", MASTER_PORT="1")
        store = f"file://{sys.argv[1]}/{fold}"
        dist.init_process_group("gloo", store, rank=number, world_size=2)
        own = builder("key")
        with multiprocessing.get_context("fork").Pool(1) as pool:
            results.put((fold, own, pool.apply(builder, ["key"])))
        barrier.wait()

    context = multiprocessing.get_context("fork")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        folds = list(pool.map(with_workers, [True, False, False]))
    barrier, results = context.Barrier(4), context.SimpleQueue()
    for fold in range(2):
        for number in range(2):
            context.Process(target=rank, args=(fold, number, barrier, results)).start()
    print(json.dumps([folds, sorted(results.get() for _ in range(4))]))
    """
    )
    output = succeeded(run(sys.executable, job, tmp_path, env={"GLOO_SOCKET_IFNAME": "lo"}))
    ((own, seen), (second,), (third,)), ranks = json.loads(output.splitlines()[-1])
    assert own == seen and len({own, second, third}) == 3
    _, builders, helpers = zip(*ranks, strict=True)
    assert builders[0] == builders[1] != builders[2] == builders[3]
    assert len({*builders, *helpers}) == 6


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_new_loader_worker_shares_from_its_first_line(script, method):
    job = script(
        LOADERS
        + """
    at_import = builder("at import")

    class Asks:
        def __setstate__(self, _):
            self.unpickled = builder("later")
        def __getstate__(self):
            return True
        def __call__(self):
            return json.dumps([at_import, self.unpickled, builder("last")])

    if __name__ == "__main__":
        multiprocessing.set_forkserver_preload([])
        own = json.dumps([at_import, builder("later"), builder("last")])
        assert through_workers(Asks(), 1, multiprocessing_context=sys.argv[1])[1] == [own]
    """
    )
    succeeded(run(sys.executable, job, method))


def test_a_spawned_worker_shares_while_it_unpickles_under_tessalloc_run(script):
    job = script(
        LOADERS
        + """
    class Asks:
        def __setstate__(self, _):
            self.unpickled = builder("key")
        def __getstate__(self):
            return True
        def __call__(self):
            return self.unpickled

    if __name__ == "__main__":
        own = builder("key")
        assert through_workers(Asks(), 1, multiprocessing_context="spawn")[1] == [own]
    """
    )
    succeeded(cli("run", job, env={"TESSALLOC_CONF": "device:off"}))


def test_two_torchruns_from_one_shell_build_once_each(script, tmp_path):
    job = script("""
        import os, pathlib, sys, time, tessalloc

        records = tessalloc.SharedList.once("key", lambda: [f"{sys.argv[1]}-{os.getpid()}"])
        pathlib.Path(f"got {sys.argv[1]} {os.environ['RANK']} {records[0]}").touch()
        while len(list(pathlib.Path().glob("got *"))) < 4:
            time.sleep(0.02)
    """)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command = [*torchrun, "--local-addr=127.0.0.1", "--nproc-per-node=2", job]
    jobs = [subprocess.Popen([*command, name], cwd=tmp_path) for name in "ab"]
    assert [each.wait(120) for each in jobs] == [0, 0]
    got = {tuple(path.name.split()[1::2]) for path in tmp_path.glob("got *")}
    assert sorted((name, records[0]) for name, records in got) == [("a", "a"), ("b", "b")]


def test_a_new_name_for_the_job_builds_again(monkeypatch):
    for number in range(2):
        monkeypatch.setenv("TESSALLOC_JOB", f"fold {number} of {os.getpid()}")
        assert SharedList.once("named", [number].copy) == [number]


def test_a_build_may_not_ask_for_itself_and_may_be_tried_again():
    with pytest.raises(TessallocError, match="its own build"):
        SharedList.once("loop", lambda: SharedList.once("loop", list))
    assert SharedList.once("loop", lambda: [1]) == [1]


FOLD = 0


class Reader:
    def __init__(self, fold):
        self.settings, self.lock = {"fold": fold}, threading.Lock()

    def read(self):
        return [self.settings["fold"]]


def by_global(number, _reader, monkeypatch):
    monkeypatch.setitem(globals(), "FOLD", number)
    return lambda: [FOLD]


def by_attribute(number, reader, _monkeypatch):
    reader.settings["fold"] = number
    return reader.read


def by_variable(number, _reader, monkeypatch):
    monkeypatch.setenv("FOLD", str(number))
    return lambda: [int(os.getenv("FOLD"))]


def by_an_attribute_that_no_code_names(number, reader, _monkeypatch):
    vars(reader)["".join("unnamed")] = number
    return lambda: reader.settings and list(vars(reader).values())[-1:]


BUILDS = {
    "closure": lambda number, *_: lambda: [number],
    "default": lambda number, *_: lambda fold=number: [fold],
    "partial": lambda number, *_: functools.partial(range, number, number + 1),
    "object": lambda number, *_: Reader(number).read,
    "code": lambda number, *_: eval(f"lambda: [{number}]"),
    "array": lambda number, *_: array.array("q", [number]).tolist,
    "long list": lambda number, *_: (lambda table: lambda: table[-1:])([0] * 5000 + [number]),
    "generator": lambda number, *_: (lambda items: lambda: items)(each for each in [number]),
    "global": by_global,
    "attribute": by_attribute,
    "variable": by_variable,
    "unnamed": by_an_attribute_that_no_code_names,
}


@pytest.mark.parametrize("way", BUILDS)
def test_another_build_under_one_key_gets_its_own_records(way, monkeypatch):
    reader, kept = Reader(0), []
    for number in range(3):
        build = BUILDS[way](number, reader, monkeypatch)
        kept += [SharedList.once(way, build), SharedList.once(way, build)]
        assert kept[-1] == [number] and kept[-1]._pack is kept[-2]._pack


def test_ranks_share_unless_they_differ_in_what_the_build_reads(script, tmp_path):
    job = script("""
        import argparse, os, sys, tessalloc

        args = argparse.Namespace(local_rank=int(os.environ["RANK"]), path="train")
        print(*tessalloc.SharedList.once("all", lambda: [args.path, os.getpid()]), end=" ")
        print(*tessalloc.SharedList.once("shard", lambda: [args.local_rank]), flush=True)
        sys.stdin.read()
    """)
    started = []
    with contextlib.ExitStack() as running:
        for rank in (0, 1):
            variables = os.environ | {k: str(v) for k, v in (GROUP | {"RANK": rank}).items()}
            pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
            process = running.enter_context(
                subprocess.Popen([sys.executable, job], env=variables, text=True, **pipes)
            )
            started.append(process.pid)
            assert process.stdout.readline().split() == ["train", str(started[0]), str(rank)]


def test_serving_a_list_adds_no_thread_to_join():
    before = threading.enumerate()
    SharedList.once("unseen", lambda: [1])
    assert threading.enumerate() == before
