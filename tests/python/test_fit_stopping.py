"""`tessalloc fit` always stops the job, and is no worse than Ctrl-C."""

import json
import signal
import subprocess
import sys
import time

import psutil
import pytest

import simgpu
from conftest import cli
from programs import succeeded

TRAINING = """
    import os, subprocess, sys, threading, time, torch
    from pathlib import Path

    def train(*_, wrap=lambda step: step, after=lambda index: None):
        model = torch.nn.Linear(64, 64).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        step = wrap(optimizer.step)
        for index in range(300):
            model(torch.ones(8, 64, device="cuda")).sum().backward()
            step()
            after(index)
"""
PYTHON = sys.executable


def processes_in(folder):
    return [each.pid for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(folder)]


@pytest.fixture
def fit(script, tmp_path):
    """No job may make the file DONE, or leave a process."""

    def start(source, *command):
        script(TRAINING + source, "train.py")
        variables = simgpu.environment(mib=300)
        result = cli("fit", "--json", *(command or ["train.py"]), env=variables, cwd=tmp_path)
        assert result.stderr.startswith("tessalloc: this really runs the job")
        assert not (tmp_path / "DONE").exists() and processes_in(tmp_path) == []
        return result

    return start


def test_files_are_written_to_their_end_and_closed(fit, tmp_path):
    source = """
    def save():
        with open("last.ckpt", "wb", 0) as file:
            for _ in range(10):
                file.write(bytes(1000))
                time.sleep(0.2)

    def after(index):
        print(index, file=log)
        if index == 2:
            threading.Thread(target=save, daemon=True).start()
            time.sleep(0.1)

    Path("lock").touch()
    try:
        with open("log", "w") as log:
            train(after=after)
    finally:
        os.remove("lock")
    """
    succeeded(fit(source))
    assert (tmp_path / "log").read_text().split() == ["0", "1", "2", "3"]
    assert (tmp_path / "last.ckpt").stat().st_size == 10_000 and not (tmp_path / "lock").exists()


@pytest.mark.parametrize(
    "line", ["{0}; touch DONE", "{0} | cat && touch DONE", "{0} & wait; touch DONE"]
)
def test_no_shell_goes_on(fit, line):
    background = "(setsid sleep 1000 &); trap true INT; "
    succeeded(fit("    train()", "bash", "-c", background + line.format(f"{PYTHON} train.py")))


@pytest.mark.parametrize(
    "waiting",
    [
        "torch.multiprocessing.spawn(train, nprocs=2)",
        "train() if sys.argv[1:] else subprocess.run([sys.executable, __file__, 'child'])",
        "(thread := threading.Thread(target=train)).start(), thread.join()",
    ],
)
def test_no_python_that_waits_for_the_job_goes_on(fit, waiting):
    source = f"""
    if __name__ == "__main__":
        {waiting}
        Path("DONE").touch()
    """
    assert json.loads(succeeded(fit(source)))["steps"] == 5


def test_a_script_that_catches_everything_is_ended(fit):
    source = """
    def forgiving(step):
        def call():
            try:
                step()
            except BaseException:
                pass
        return call

    train(wrap=forgiving)
    Path("DONE").touch()
    """
    succeeded(fit(source))


def test_a_compiled_step_is_stopped_and_the_answer_says_so(fit):
    source = """
    train(wrap=lambda step: torch.compile(lambda: step(), backend="eager"))
    Path("DONE").touch()
    """
    found = json.loads(succeeded(fit(source)))
    assert found["batches"] == 40 and "not seen to step" in found["warnings"][0]


@pytest.mark.parametrize("call", ["(weight * 2).sum().backward()", "graph.replay()"])
def test_a_job_without_modules_is_stopped(fit, call):
    source = f"""
    weight, graph = torch.ones(8, device="cuda", requires_grad=True), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        weight.detach().mul_(2)
    for _ in range(300):
        {call}
    Path("DONE").touch()
    """
    succeeded(fit(source))


def test_a_loop_of_plain_operators_is_stopped_once_its_peak_stands(fit):
    source = """
    from tessalloc._training import stopping
    stopping._SECONDS_OF_SAMENESS = 2
    while True:
        torch.ones(1 << 20, device="cuda")
    """
    assert json.loads(succeeded(fit(source)))["peak_bytes"] == 4 << 20


def test_a_job_that_does_nothing_is_stopped_at_the_timeout(fit):
    result = fit("", "--timeout=1", "sh", "-c", "sleep 1000; touch DONE")
    assert result.returncode == 2 and "raise --timeout" in result.stderr


@pytest.mark.parametrize("name", [signal.SIGINT, signal.SIGKILL])
def test_the_job_ends_with_fit(tmp_path, name):
    command = [PYTHON, "-m", "tessalloc", "fit", "sh", "-c", "echo begun; sleep 1000; touch DONE"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE) as running:
        assert b"begun\n" in iter(running.stderr.readline, b"")
        running.send_signal(name)
        running.stderr.read()
    deadline = time.monotonic() + 60
    while processes_in(tmp_path):
        assert time.monotonic() < deadline
    assert not (tmp_path / "DONE").exists()
