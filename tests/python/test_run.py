import ast
import os
import re
import select
import signal
import subprocess
import sys
import venv
import zipfile

import pytest

import simgpu
from conftest import cli, run
from programs import succeeded
from tessalloc._support.package import startup_folder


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


SAY = 'echo "$1 ${PYTHONPATH##*/_startup*}"\n'  # the second word is empty under Tessalloc
PYTHON_SAY = "import sys; print(sys.argv[1], sys.prefix)\n"


@pytest.mark.parametrize(
    ("name", "shebang", "mode"),
    [
        ("job.sh", "#!/bin/bash\n", 0o755),
        ("job", "#! /usr/bin/env bash\n", 0o644),
        ("job", "#!/bin/sh -e\n", 0o644),
        ("job.sh", "", 0o644),
        ("job", "", 0o755),
    ],
)
def test_a_shell_script_runs(script, name, shebang, mode):
    path = script(shebang + SAY, name)
    path.chmod(mode)
    result = cli("run", name, "two words", cwd=path.parent, env={"PYTHONPATH": "theirs"})
    assert succeeded(result) == "two words \n"


@pytest.mark.parametrize("name", ["job.py", "plain", "shebang", "folder", "job.zip", "/dev/stdin"])
def test_python_programs_get_this_interpreter(script, tmp_path, name):
    script("#!/bin/false\n" + PYTHON_SAY, "job.py").chmod(0o755)
    script(PYTHON_SAY, "plain").chmod(0o755)
    script("#!/usr/bin/python3\n" + PYTHON_SAY, "shebang").chmod(0o755)
    (tmp_path / "folder").mkdir()
    script(PYTHON_SAY, "folder/__main__.py")
    with zipfile.ZipFile(tmp_path / "job.zip", "w") as archive:
        archive.writestr("__main__.py", PYTHON_SAY)
    assert succeeded(cli("run", name, "x", cwd=tmp_path, input=PYTHON_SAY)) == f"x {sys.prefix}\n"


def test_another_environments_interpreter_and_commands_stay_in_it(script, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    command = script(f"#!{python}\n{PYTHON_SAY}", "env/bin/torchrun")
    command.chmod(0o755)
    for words in ([python, "-u", command], [command]):
        assert succeeded(cli("run", *words, "x")) == f"x {tmp_path}/env\n"


def test_a_folder_does_not_hide_a_command(tmp_path):
    (tmp_path / "echo").mkdir()
    assert succeeded(cli("run", "echo", "--record", "-m", cwd=tmp_path)) == "--record -m\n"


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"#!/no/such/shell\n", "/no/such/shell does not exist"),
        (b"#!/bin/sh\r\necho\r\n", "dos2unix"),
        (b"\x7fELF", "cannot be run: Permission denied"),
    ],
)
def test_a_file_that_cannot_run_is_explained(tmp_path, content, named):
    (tmp_path / "job").write_bytes(content)
    result = cli("run", tmp_path / "job")
    assert result.returncode == 2
    assert named in result.stderr


@pytest.mark.parametrize(
    ("start", "cause"), [("PYTHONPATH=. $1", "PYTHONPATH was replaced"), ("$1 -uI", "with -uI")]
)
def test_a_python_that_escapes_is_named(script, tmp_path, start, cause):
    (tmp_path / "libtorch_python.so").write_bytes(b"stands in for the framework")
    job = """
        import mmap, sys
        file = open("libtorch_python.so")
        library = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        sys.stdin.read()
    """
    shell = script(f"{start} {script(job)}", "job.sh")
    command = [sys.executable, "-m", "tessalloc", "run", shell, sys.executable]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as process:
        assert select.select([process.stderr], [], [], 60)[0]
        assert re.search(f"runs without Tessalloc.*{cause}", process.stderr.readline())


@pytest.mark.parametrize("command", [["env"], ["--help"], ["replay", "job.trace"], ["run", "yes"]])
def test_a_closed_pipe_ends_a_command_quietly(script, tmp_path, command):
    script("a 1 512 0", "job.trace")
    reader, writer = os.pipe()
    os.close(reader)
    pipes = {"capture_output": False, "stdout": writer, "stderr": subprocess.PIPE}
    result = cli(*command, cwd=tmp_path, **pipes)
    os.close(writer)
    assert (result.returncode, result.stderr) == (-signal.SIGPIPE, "")


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGTERM, -15), (signal.SIGUSR1, 3)])
def test_signals_reach_the_script(script, sent, status):
    path = script("""
        import signal, sys
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(3))
        print("ready", flush=True)
        signal.pause()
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
        ("'13.0'", True, 0, "only the host tools are on, since this Tessalloc needs torch 2.0"),
        ("'13.0'", False, 0, "not 1.13.1"),
        ("None", True, 0, "no CUDA"),
    ],
)
def test_a_torch_that_cannot_be_served_is_never_silent(script, cuda, has_gpu, status, message):
    machine = simgpu.environment() if has_gpu else {"CUDA_VISIBLE_DEVICES": ""}
    script(f"__version__ = '1.13.1'\nclass version: cuda = {cuda}", "torch.py")
    result = cli("run", script("try: import torch\nexcept Exception: pass"), env=machine)
    assert result.returncode == status
    assert message in result.stderr


def test_a_python_that_is_too_old_runs_its_job_with_one_notice(script):
    hook = startup_folder() / "sitecustomize.py"
    for path in (hook, hook.parents[1] / "_support/imports.py"):
        ast.parse(path.read_text(), feature_version=(3, 5))
    script("print('imported')", "torch.py")
    job = script(f"""
        import subprocess, sys
        sys.hexversion = 0x030900F0
        exec(open("{hook}").read(), {{"__file__": "{hook}"}})
        import torch
        assert "tessalloc" not in sys.modules
        if len(sys.argv) == 1:
            subprocess.run([sys.executable, __file__, "child"], check=True)
    """)
    result = run(sys.executable, job)
    assert succeeded(result).split() == ["imported"] * 2
    assert result.stderr.count("needs Python 3.10 or later") == 1


def test_a_child_in_another_environment_is_covered(script):
    script("__version__ = '1.13.1'\nclass version: cuda = '13.0'", "torch.py")
    other_python = os.path.realpath(sys.executable)
    path = script(f"import os; os.execl(*[{other_python!r}] * 2, '-c', 'import torch')")
    assert "this Tessalloc needs torch" in cli("run", path, cwd=path.parent).stderr


@pytest.mark.parametrize(
    ("arguments", "settings", "named"),
    [
        (["missing.py"], "", "missing.py"),
        (["-I", "job.py"], "", "-I"),
        ([], "", "SCRIPT"),
        (["/"], "", "without __main__.py"),
        (["A=1", "echo"], "", "set variables before"),
        (["echo"], "headroom:512", "needs a unit"),
        (["echo"], "colour:red", "colour"),
        (["echo"], "jemalloc:maybe", "none of on, off and all"),
        (["echo"], "stall:soon", "soon"),
        (["echo"], "page_size:12 gigs", "12 gigs"),
    ],
)
def test_mistakes_are_named_before_anything_runs(arguments, settings, named):
    result = cli("run", *arguments, env={"TESSALLOC_CONF": settings})
    assert (result.returncode, result.stdout) == (2, "")
    assert named in result.stderr
    assert "Traceback" not in result.stderr
