"""The lines with which `tessalloc run` ends."""

import os
import pty
import re

import pytest

import simgpu
from conftest import cli
from programs import succeeded

JOB = """
    import contextlib, tessalloc, torch

    def empty(mib):
        return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")

    kept = [empty(10) for _ in range(20)][::2]
    empty(100)
    with contextlib.suppress(torch.OutOfMemoryError):
        empty(300)
    tessalloc.step_end()
    del kept
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    held = b"x" * (300 << 20)
    print("the job's last line")
"""


def on_a_terminal(*arguments, env):
    ours, theirs = pty.openpty()
    cli(*arguments, env=env, capture_output=False, stdout=theirs, stderr=theirs, check=True)
    os.write(theirs, b"end")
    said = b""
    while not said.endswith(b"end"):
        said += os.read(ours, 4096)
    for descriptor in (ours, theirs):
        os.close(descriptor)
    return [line for line in said.decode().splitlines()[:-1] if "compiling" not in line]


@pytest.mark.each_torch
def test_a_terminal_gets_the_whole_jobs_figures_last(script):
    last, peaks, deeds, host = on_a_terminal("run", script(JOB), env=simgpu.environment(mib=256))
    assert last == "the job's last line"
    assert peaks == (
        "tessalloc: GPU 0 peaked at 200.00 MiB live and 200.00 MiB reserved, of 256.00 MiB."
    )
    assert deeds == (
        "tessalloc: In 1 step it remapped 100.00 MiB of idle memory and refused 1 request."
    )
    size = re.fullmatch(r".* job's host memory peaked at about (.*) MiB, in 1 process.", host)[1]
    assert 300 < float(size) < 1000


def test_it_can_be_turned_off_and_a_pipe_gets_none(script):
    job, variables = script(JOB), simgpu.environment(mib=256)
    said = on_a_terminal("run", job, env=variables | {"TESSALLOC_CONF": "summary:off"})
    assert said == ["the job's last line"]
    result = cli("run", job, env=variables)
    assert succeeded(result) == "the job's last line\n" and "peaked" not in result.stderr


def test_of_ranks_that_have_no_number_one_prints_it(script):
    job = script("""
        import torch

        def train(rank, together):
            torch.empty(1 << 20, device=rank)
            together.wait()

        if __name__ == "__main__":
            together = torch.multiprocessing.get_context("spawn").Barrier(2)
            torch.multiprocessing.spawn(train, (together,), nprocs=2)
    """)
    result = cli("run", job, env=simgpu.environment(devices=2) | {"TESSALLOC_CONF": "summary:on"})
    succeeded(result)
    assert (result.stderr.count("4.00 MiB live"), result.stderr.count("host memory")) == (1, 1)


def test_without_a_watchdog_or_a_gpu_it_says_what_it_knows(script):
    settings = {"TESSALLOC_CONF": "summary:on,watchdog:off,device:off"}
    result = cli("run", script("import torch; raise SystemExit(3)"), env=settings)
    assert result.returncode == 3
    assert re.search(r"kept no tensor.*\n.*This process's host memory peaked at \d+", result.stderr)
