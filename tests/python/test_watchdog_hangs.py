"""A job that is idle while it waits for a loader gets its stacks, and no other job does."""

import re
import subprocess
import sys
import time

import psutil
import pytest

from tessalloc._os import other_processes, own_memory
from tessalloc.host import frozen_stacks
from watched_jobs import start_job as start_job
from watched_jobs import warnings_in

LOADER = """
    import ctypes, functools, signal, threading, torch

    class Calls(torch.utils.data.Dataset):
        def __init__(self, action, length=2):
            self.action, self.length = action, length

        def __len__(self):
            return self.length

        def __getitem__(self, index):
            self.action()
            return index

    def load(action, workers=2, length=2, **options):
        loader = torch.utils.data.DataLoader(Calls(action, length), num_workers=workers, **options)
        assert len(list(loader)) == length
"""
SHOWN = r"It stands here:(\n  .*)+\n"


def section(said, heading):
    return re.search(rf"\n  {heading} [\d, ]+:((?:\n    .*)+)", said)[1]


def test_each_hang_is_shown_once_and_the_job_goes_on_unharmed(start_job):
    job = start_job(
        f"""{LOADER}
    def read_from_a_dead_disk():
        wait_at("disk")

    def readable(name):
        os.mkfifo(name)
        return (ctypes.c_int * 2)(os.open(name, os.O_RDONLY | os.O_NONBLOCK), 1)

    # It keeps the GIL, and a signal would end it with an error even under SA_RESTART.
    poll = ctypes.PyDLL(None).poll

    def décode():
        assert poll(readable("décode"), 1, -1) == 1

    def resize():
        assert poll(readable("resize"), 1, -1) == 1

    def set_up(worker):
        wait_at("init")

    for number in signal.valid_signals() - {{signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}}:
        signal.signal(number, lambda number, _: os._exit(number))
    load(read_from_a_dead_disk)
    load(décode, workers=1, length=1)
    load(resize, workers=0, length=1)
    load(int, worker_init_fn=set_up)
    """,
        "stall:1s",
    )
    said = job.until(SHOWN)
    assert "waiting for a loader's first batch" in said and "tessalloc/" not in said
    assert re.search(r'job.py", line \d+, in load\n.*in __next__', section(said, "Main process"))
    assert re.search(r"Worker \d+, \d+:", said)
    worker = section(said, "Worker")
    assert re.search(r"in __getitem__\n.*in read_from_a_dead_disk\n.*in wait_at$", worker)
    assert "in load" not in worker  # which the fork has only inherited
    job.open("disk")

    source = (job.folder / "job.py").read_text().splitlines()
    for name, heading in (("décode", "Worker"), ("resize", "Main process")):
        line = source.index(f"def {name}():") + 2
        shown = section(job.until(SHOWN), heading)
        assert shown.endswith(f'job.py", line {line}, in {name}')
        (job.folder / name).write_text("go on")

    assert "in set_up" in section(job.until(SHOWN), "Worker")
    job.open("init")
    assert len(warnings_in(job.finish())) == 4


def test_only_a_wait_for_an_idle_loader_counts_and_a_repeat_is_not_shown(start_job):
    job = start_job(
        f"""{LOADER}
    def compute():
        deadline = time.monotonic() + 2
        while time.monotonic() < deadline:
            pass

    def pause():
        time.sleep(3)

    def import_slowly():
        for number in range(25):
            sys.modules[f"slow{{number}}"] = os
            time.sleep(0.1)

    load(compute, workers=1, length=1)
    load(import_slowly, workers=1, length=1)
    for _ in torch.utils.data.DataLoader(range(1), num_workers=1):
        pause()  # with its worker idle too
    ctypes.PyDLL(None).sleep(2)
    be_looked_at()
    say("all was well")
    rounds_left = 2
    while rounds_left:
        load(pause, workers=1, length=1)
        rounds_left -= os.path.exists("shown")
    """,
        "stall:1s",
    )
    assert "watchdog" not in job.until("all was well").partition("all was well")[0]
    job.until(SHOWN)
    job.open("shown")
    assert len(warnings_in(job.finish())) == 1


def test_the_time_for_which_a_job_was_stopped_is_no_wait(start_job):
    source = """
    import signal
    from tessalloc.host import waits

    def fetch(loader):
        be_looked_at()
        say("stopping")
        os.kill(os.getpid(), signal.SIGSTOP)

    waits.noted(fetch)(None)
    """
    job = start_job(source, "stall:2s")
    job.until("stopping")
    stopped = psutil.Process(job.process.pid)
    while stopped.status() != psutil.STATUS_STOPPED:
        time.sleep(0.05)
    time.sleep(5)  # in which it must say nothing
    stopped.resume()
    assert job.finish() == "stopping\n"


def test_a_job_that_is_a_containers_first_process_gets_its_stack(start_job):
    container = ("unshare", "--map-root-user", "--pid", "--fork", "--mount-proc")
    if subprocess.run([*container, "true"]).returncode:
        pytest.skip("this machine allows no namespace of processes")
    source = "from tessalloc.host import waits; waits.noted(wait_at)('never')"
    assert "Main process 1:" in start_job(source, "stall:1s", prefix=container).until(SHOWN)


def test_a_spawned_worker_that_hangs_before_it_has_imported_torch_is_shown(start_job):
    job = start_job(
        f"""
    if __name__ != "__main__":
        wait_at("licence server")
    {LOADER}
    if __name__ == "__main__":
        load(functools.partial(len, bytes(1 << 20)), multiprocessing_context="spawn")
    """,
        "stall:1s",
    )
    said = job.until(SHOWN)
    assert "waiting for a loader to start worker 1 of 2" in said and "has died" not in said
    assert section(said, "Worker").endswith("in wait_at")


@pytest.mark.parametrize(
    ("death", "explanation"),
    [
        ("raise MemoryError", r"MemoryError\.\n.*out of memory.*host_limit"),
        ("os.kill(os.getpid(), 9)", r"it was ended by signal 9 .*\n.*out of memory"),
    ],
)
def test_a_worker_that_dies_while_it_is_sent_the_dataset_is_explained(
    start_job, death, explanation
):
    job = start_job(
        f"""
    if __name__ != "__main__":
        {death}
    {LOADER}
    load(functools.partial(len, bytes(1 << 20)), multiprocessing_context="spawn")
    """,
        "stall:1s,host_limit:1GiB",
    )
    death, hang = warnings_in(job.until(SHOWN))
    assert re.match(rf"a loader's worker 1 of 2 .* died while starting: {explanation}", death)
    assert "may now wait for ever" in death and "has died, so this never ends" in hang


def test_a_script_without_a_guard_is_told_so_once(start_job):
    job = start_job(f'{LOADER}\n    load(int, 1, multiprocessing_context="spawn")', "")
    (warning,) = warnings_in(job.finish(status=1))
    assert 'under `if __name__ == "__main__":`' in warning


def test_a_process_that_is_ended_on_purpose_while_it_starts_is_no_death(start_job):
    job = start_job(
        """
    import multiprocessing
    from tessalloc.host import waits

    if __name__ != "__main__":
        open("starting", "w").close()
        wait_at("never")

    child = multiprocessing.get_context("spawn").Process(daemon=True)
    child.start()
    wait_at("starting")
    be_looked_at()
    child.kill()
    waits.noted(lambda loader: (time.sleep(1.5), be_looked_at()), starts_workers=True)(None)
    """,
        "",
    )
    assert job.finish() == ""


def test_stacks_that_are_read_from_memory_are_those_that_python_gives():
    def walk():
        yield from map(lambda _: 读取(), [0])  # noqa: C417 (a call from C)

    def 读取():
        with own_memory.lent() as descriptors:
            window = other_processes.Window(0, descriptors)
            return frozen_stacks.read(window.read, frozen_stacks.landmarks()), sys._getframe(1)

    def callers(frame):
        while frame:
            yield frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name
            frame = frame.f_back

    (main, *_), _ = next(walk())
    expected = list(callers(sys._getframe(1)))[::-1]
    assert main.thread == "" and list(main.frames[: len(expected)]) == expected
    names = [frame.function for frame in main.frames[len(expected) + 1 :]]
    assert names[:3] == ["walk", "<lambda>", "读取"]


def test_memory_that_is_no_python_gives_no_stack():
    marks = frozen_stacks.landmarks()
    assert frozen_stacks.read(lambda address, size: b"", marks) == []
    assert frozen_stacks.read(other_processes.Window(0, []).read, marks) == []
    assert frozen_stacks.read(None, marks | {"build": [3, 99]}) == []


def test_a_breakpoint_in_a_dataset_is_no_hang():
    source = """if True:
        import os, pdb
        from tessalloc._os import other_processes, own_memory
        from tessalloc.host import frozen_stacks, stacks

        def look(*_):
            with own_memory.lent() as descriptors:
                window = other_processes.Window(0, descriptors)
                found = frozen_stacks.read(window.read, frozen_stacks.landmarks())
            print(stacks.is_in_a_debugger(found))

        look()
        pdb.Pdb.interaction = lambda *_: (look(), os._exit(0))
        pdb.Pdb(nosigint=True).set_trace()
        pass
    """
    said = subprocess.run([sys.executable, "-uc", source], capture_output=True, text=True).stdout
    assert said.split()[:2] == ["False", "True"]
