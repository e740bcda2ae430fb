"""`tessalloc run` on Windows."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import psutil
import pytest

from conftest import cli, run
from programs import succeeded

NOTICE = (
    "tessalloc: on Windows only the host tools are on; the GPU allocator and jemalloc stay off\n"
)
COMMAND = Path(sysconfig.get_path("scripts", "nt_user"), "tessalloc.exe")
LAUNCHERS = {"module": [sys.executable, "-m", "tessalloc"], "command": [COMMAND]}
LAUNCHER_NAMES = ["module", pytest.param("command", marks=pytest.mark.short)]
ECHO = "import json, sys; print(json.dumps(sys.argv[1:]))\n"
# Its child is deaf to the console, and would outlive it.
LEAVES_A_CHILD = """
    import os, subprocess, sys
    sleep = [sys.executable, "-S", "-c", "import time; print(flush=True); time.sleep(600)"]
    alone = subprocess.DETACHED_PROCESS | subprocess.CREATE_NEW_PROCESS_GROUP
    child = subprocess.Popen(sleep, creationflags=alone, stdout=subprocess.PIPE)
    child.stdout.readline()
    print(os.getpid(), child.pid, flush=True)
    sys.stdin.readline()
"""


@pytest.mark.parametrize("launcher", LAUNCHER_NAMES)
def test_arguments_input_and_status_pass_through(script, launcher):
    path = script(ECHO + "print(input()); sys.exit(7)", "mein größter 数据 job.py")
    arguments = [
        "two words",
        "größe 数据 😀",
        'a "quote"',
        "C:\\a b\\",
        "",
        "%PATH%",
        "a&b",
        "*",
        "-h",
    ]
    result = run(*LAUNCHERS[launcher], "run", path, *arguments, input="typed")
    echoed, typed = result.stdout.splitlines()
    assert (json.loads(echoed), typed) == (arguments, "typed")
    assert (result.returncode, result.stderr) == (7, NOTICE)


def test_the_status_of_a_crash_passes_through(script):
    crash = (
        "import ctypes; ctypes.windll.kernel32.TerminateProcess(ctypes.c_void_p(-1), 0xC0000005)"
    )
    assert cli("run", script(crash)).returncode == 0xC0000005


@pytest.mark.parametrize("launcher", LAUNCHER_NAMES)
def test_the_job_decides_what_ctrl_c_means(script, launcher):
    path = script("""
        import ctypes, sys, time
        try:
            ctypes.windll.kernel32.GenerateConsoleCtrlEvent(0, 0)
            for _ in range(600):
                time.sleep(0.1)
        except KeyboardInterrupt:
            time.sleep(1)  # a launcher that had ended would end the job meanwhile
            print("saved")
            sys.exit(5)
    """)
    # The event goes to every process of a console, so the launcher gets one of its own.
    result = run(*LAUNCHERS[launcher], "run", path, creationflags=subprocess.CREATE_NO_WINDOW)
    assert (result.returncode, result.stdout, result.stderr) == (5, "saved\n", NOTICE)


@pytest.mark.parametrize(
    "ending",
    [
        pytest.param("by itself", marks=pytest.mark.short),
        pytest.param("launcher killed", marks=pytest.mark.short),
        "launcher killed, no watchdog",
        "command by itself",  # whose .exe has a job object of its own
        "command killed",
        "job killed",
    ],
)
def test_processes_end_with_a_killed_launcher_and_otherwise_stay(script, ending):
    launcher = subprocess.Popen(
        [*LAUNCHERS["command" if "command" in ending else "module"], "run", script(LEAVES_A_CHILD)],
        env=os.environ | {"TESSALLOC_CONF": "watchdog:off" if "no watchdog" in ending else ""},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    with launcher:
        job, child = map(psutil.Process, map(int, launcher.stdout.readline().split()))
        family = psutil.Process(launcher.pid).children(recursive=True)
        assert job in family and child in family
        if "by itself" in ending:
            launcher.stdin.close()
        else:
            (job if ending == "job killed" else launcher).kill()
        launcher.wait(60)
        if "by itself" in ending or ending == "job killed":
            assert psutil.wait_procs([child], timeout=2)[1] == [child]
            for each in (*child.children(recursive=True), child):
                each.kill()
        assert psutil.wait_procs(family, timeout=60)[1] == []


def test_a_batch_file_gets_its_arguments_as_text(script, tmp_path):
    script(ECHO, "echo.py")
    script(f'@"{sys.executable}" echo.py %*\n@exit /b 3\n', "my job.BAT")
    arguments = ["--lr=0.1", "two words", "a&b", "x|y>z", ""]
    result = cli("run", "my job.BAT", *arguments, cwd=tmp_path)
    assert (result.returncode, json.loads(result.stdout)) == (3, arguments)
    for word in ("%PATH%", '"&echo'):
        result = cli("run", "my job.BAT", word, cwd=tmp_path)
        assert (result.returncode, result.stdout) == (2, "")
        assert "cannot be passed to a batch file" in result.stderr


def test_modules_commands_and_other_environments_run(script, tmp_path):
    script(ECHO, "job.py")
    (tmp_path / "plain").write_bytes(b"#!/usr/bin/env python3\r\n" + ECHO.encode())
    venv.create(tmp_path / "other env")
    on_path = {"PATH": str(Path(sys.executable).parent)}
    for program in (
        ["-m", "job"],
        ["plain"],
        ["python", "job.py"],
        [sys.executable, "job.py"],
        ["other env\\Scripts\\python", "job.py"],
    ):
        assert succeeded(cli("run", *program, "x", cwd=tmp_path, env=on_path)) == '["x"]\n'


@pytest.mark.short
def test_a_python_without_our_dependencies_is_watched(script, tmp_path):
    venv.create(tmp_path / "bare")
    path = script("""
        import importlib.util, multiprocessing, sys

        def greet():
            from tessalloc.host import reporter
            print(importlib.util.find_spec("win32job"), reporter.ask_for_summary(float("inf")))

        if __name__ == "__main__":
            multiprocessing.Process(target=greet).start()
    """)
    said = succeeded(cli("run", tmp_path / "bare/Scripts/python.exe", path))
    assert said.startswith("None {") and "'processes': 3" in said  # with the venv's redirector


def test_what_cannot_run_is_named(script, tmp_path):
    script("no program", "broken.exe")
    script("python train.py", "job.ps1")
    causes = {"数据.py": "no such script", "broken.exe": "cannot be run", "job.ps1": "write `tess"}
    for name, cause in causes.items():
        result = cli("run", name, cwd=tmp_path)
        assert result.returncode == 2
        assert f"{name}: {cause}" in result.stderr


def test_a_host_log_is_recorded_and_drawn(script, tmp_path):
    path = script("""
        import pathlib, time
        while '"seconds"' not in pathlib.Path("größe.trace.host").read_text():
            time.sleep(0.1)
    """)
    succeeded(cli("run", "--record", "größe.trace", path, cwd=tmp_path))
    assert succeeded(cli("report", "größe.trace", cwd=tmp_path)) == "report.html\n"
    assert "größe.trace" in (tmp_path / "report.html").read_text("utf-8")
