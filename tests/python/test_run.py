import os
import signal
import subprocess
import sys

import pytest

import simgpu
from conftest import cli
from programs import succeeded


def test_arguments_input_and_status_pass_through(script):
    path = script("""
        import sys
        print(__name__, sys.argv[1:], input(), "torch" in sys.modules)
        sys.exit(7)
    """)
    arguments = ["--help", "-m", "two words", "$(x)", "--", ""]
    result = cli("run", path, *arguments, input="typed")
    assert (result.returncode, result.stdout) == (7, f"__main__ {arguments} typed False\n")


def test_a_module_or_a_command_runs(script):
    folder = script("import sys; print(sys.argv[1:])", "job.py").parent
    assert succeeded(cli("run", "-m", "job", "-h", cwd=folder)) == "['-h']\n"
    assert succeeded(cli("run", "--", "echo", "hello")) == "hello\n"


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGTERM, -15), (signal.SIGUSR1, 3)])
def test_signals_reach_the_script(script, sent, status):
    path = script("""
        import signal, sys, time
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(3))
        print("ready", flush=True)
        time.sleep(60)
    """)
    command = [sys.executable, "-m", "tessalloc", "run", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(sent)
        assert process.wait(30) == status


def test_the_users_path_and_sitecustomize_still_work(script, tmp_path):
    (tmp_path / "site").mkdir()
    script("print('customized')", "site/sitecustomize.py")
    path = script("import sitecustomize; print(sitecustomize.__file__)")
    nested = ("run", "-m", "tessalloc", "run", path)
    lines = succeeded(
        cli(*nested, env={"PYTHONPATH": str(tmp_path / "site"), "PYTHONUNBUFFERED": "1"})
    )
    assert lines.split() == ["customized"] * 3 + [str(tmp_path / "site/sitecustomize.py")]


@pytest.mark.parametrize(
    ("cuda", "has_gpu", "status", "message"),
    [
        ("'13.0'", True, 1, "device:off"),
        ("'13.0'", False, 0, "not 2.99.0"),
        ("None", True, 0, "no CUDA"),
    ],
)
def test_a_torch_that_cannot_be_served_is_never_silent(script, cuda, has_gpu, status, message):
    machine = simgpu.environment() if has_gpu else {"CUDA_VISIBLE_DEVICES": ""}
    script(f"__version__ = '2.99.0'\nclass version: cuda = {cuda}", "torch.py")
    result = cli("run", script("try: import torch\nexcept Exception: pass"), env=machine)
    assert result.returncode == status
    assert message in result.stderr


def test_a_child_in_another_environment_is_covered(script):
    script("__version__ = '2.99.0'\nclass version: cuda = '13.0'", "torch.py")
    other_python = os.path.realpath(sys.executable)
    path = script(f"import os; os.execl(*[{other_python!r}] * 2, '-c', 'import torch')")
    assert "this Tessalloc supports" in cli("run", path, cwd=path.parent).stderr


@pytest.mark.parametrize(
    ("arguments", "settings", "named"),
    [
        (["missing.py"], "", "missing.py"),
        (["-I", "job.py"], "", "-I"),
        ([], "", "SCRIPT"),
        (["echo"], "colour:red", "colour"),
        (["echo"], "jemalloc:maybe", "neither on nor off"),
        (["echo"], "stall:soon", "soon"),
        (["echo"], "page_size:12 gigs", "12 gigs"),
    ],
)
def test_mistakes_are_named_before_anything_runs(arguments, settings, named):
    result = cli("run", *arguments, env={"TESSALLOC_CONF": settings})
    assert (result.returncode, result.stdout) == (2, "")
    assert named in result.stderr
    assert "Traceback" not in result.stderr
