"""A torch newer than any that Tessalloc knows, and damaged files in the cache.

The installed torch plays it under another version, and a script that copies plays the compiler.
"""

import os
import sys
import time

import pytest
import torch

import simgpu
from conftest import cli, run
from programs import succeeded
from tessalloc import TessallocError
from tessalloc._adapters.torch import shim, trial
from tessalloc.cli import doctor

NIGHTLY = "3.0.0.dev20280101+cu140"
JOB = """
    import subprocess, sys, torch, tessalloc
    from tessalloc.host import bulletin

    torch.optim.SGD([torch.empty(1, device="cuda")]).step()
    print(torch.cuda.get_allocator_backend(), bulletin.board.last_progress > 0, flush=True)
    if sys.argv[1:]:
        try:
            tessalloc.install()
        except tessalloc.TessallocError as error:
            print("raised", "self-check crashed" in str(error), flush=True)
        subprocess.run([sys.executable, __file__], check=True)
"""


@pytest.fixture(scope="module")
def real_shim():
    return shim.build()


@pytest.fixture
def library(script, tmp_path):
    def build(source):
        path = tmp_path / "library.so"
        succeeded(run("cc", "-shared", "-fPIC", "-o", path, script(source, "library.c")))
        return path

    return build


@pytest.fixture
def compiler(script, tmp_path):
    """Variables for a compiler whose output is the given file. It counts its runs in `runs`."""

    def copying(output):
        path = script(
            f"""\
            #!/bin/sh
            echo >> {tmp_path}/runs
            while [ "$1" != -o ]; do shift; done
            cp {output} "$2"
            """,
            "compiler",
        )
        path.chmod(0o755)
        return {"CXX": str(path), "TESSALLOC_CACHE_DIR": str(tmp_path / "cache")}

    return copying


@pytest.fixture
def nightly_on_gpu(script, tmp_path):
    """Variables under which every Python's torch is a nightly, the self-check's too."""
    (tmp_path / "site").mkdir()
    source = f"""
        import sys
        from importlib.machinery import SourceFileLoader

        def load_and_rename(loader, module, load=SourceFileLoader.exec_module):
            load(loader, module)
            if module.__name__ == "torch.version":
                module.__version__ = "{NIGHTLY}"

        SourceFileLoader.exec_module = load_and_rename
        if sys.argv[0] == "-c":
            open("{tmp_path}/checks", "a").write("x")
    """
    script(source, "site/sitecustomize.py")
    return simgpu.environment() | {"PYTHONPATH": str(tmp_path / "site")}


@pytest.fixture
def here(monkeypatch):
    """Makes this process's torch a nightly, with these variables."""
    variables = simgpu.environment()
    monkeypatch.setattr(torch, "__version__", NIGHTLY)

    def begin(more):
        for name, value in (variables | more).items():
            monkeypatch.setenv(name, value)

    return begin


def as_a_new_rank():
    trial._outcomes.clear()
    try:
        return trial.failure()
    finally:
        trial._outcomes.clear()
        os.environ.pop("TESSALLOC_PASSED", None)


@pytest.mark.parametrize(
    ("version", "untested"),
    [
        ("2.10.0", False),
        ("2.16.1+cu132", False),
        ("2.16.0.post1", False),
        ("2.16.0a0+git1234567", True),
        ("2.15.0.dev20260901+cu130", True),
        ("2.100.0", True),
        ("3.0", True),
        ("10.1rc2", True),
    ],
)
def test_which_versions_are_tried(monkeypatch, version, untested):
    monkeypatch.setattr(torch, "__version__", version)
    assert (shim.refusal(), shim.is_untested()) == (None, untested)


def test_a_job_goes_on_with_one_notice_after_one_check(
    script, tmp_path, nightly_on_gpu, compiler, real_shim
):
    no_second_shim = {"TESSALLOC_CONF": "jemalloc:off"}
    variables = nightly_on_gpu | compiler(real_shim) | no_second_shim
    result = cli("run", script(JOB), "parent", env=variables)
    assert succeeded(result).split() == ["tessalloc", "True"] * 2
    assert result.stderr.count(f"torch {NIGHTLY} is untested, but passed") == 1
    assert "warning" not in result.stderr
    assert (tmp_path / "checks").read_text() == "x"


def test_after_a_crash_it_goes_on_with_the_host_tools_and_one_warning(
    script, tmp_path, nightly_on_gpu, compiler, library
):
    crashing = library("__attribute__((constructor)) void crash(void) { __builtin_trap(); }")
    result = cli("run", script(JOB), "parent", env=nightly_on_gpu | compiler(crashing))
    assert succeeded(result).split() == ["native", "True", "raised", "True", "native", "True"]
    assert result.stderr.count("tessalloc: warning") == 1
    assert "host tools" in result.stderr
    assert (tmp_path / "checks").read_text() == "x"


def test_without_a_compiler_it_is_a_pluggable_allocator_after_one_check(
    script, tmp_path, nightly_on_gpu
):
    bare = {"CXX": "no-such-compiler", "TESSALLOC_CACHE_DIR": "/dev/null/cache"}
    result = cli("run", script(JOB), "parent", env=nightly_on_gpu | bare)
    assert succeeded(result).split() == ["tessalloc", "True"] * 2
    for words in ("is its pluggable allocator", "is untested, but passed"):
        assert result.stderr.count(words) == 1
    assert "warning" not in result.stderr
    assert (tmp_path / "checks").read_text() == "x"


def test_a_pluggable_allocator_that_fails_the_check_leaves_the_stock_one(here, script, monkeypatch):
    python = script("#!/bin/sh\nexit 1\n", "python")
    python.chmod(0o755)
    here({"CXX": "no-such-compiler", "TESSALLOC_CACHE_DIR": "/dev/null/cache"})
    monkeypatch.setattr(sys, "executable", str(python))
    framework, missing = doctor._torch()
    assert framework.level == doctor.PROBLEM
    assert "only the host tools work" in framework.text and "self-check failed" in framework.text
    assert "no-such-compiler" in missing.text


def test_a_wrong_result_fails_and_doctor_says_which(here, compiler, library):
    names = ("install", "core", "settings")
    here(
        compiler(library("".join(f"int tessalloc_torch_{name}() {{return 1;}}" for name in names)))
    )
    (finding,) = doctor._torch()
    assert finding.level == doctor.PROBLEM
    assert "wrong result: another allocator is in use" in finding.text


def test_a_hang_is_cut_short(here, compiler, script, monkeypatch, tmp_path):
    python = script("#!/bin/sh\nexec sleep 600\n", "python")
    python.chmod(0o755)
    here(compiler(python))
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setattr(trial, "SECONDS", 0.1)
    assert "did not end" in as_a_new_rank().reason
    python.unlink()
    assert "did not end" in as_a_new_rank().reason


def test_a_failure_is_kept_until_it_is_old_or_the_compiler_changes(here, compiler, tmp_path):
    def compilations():
        assert "does not compile" in as_a_new_rank().reason
        return len((tmp_path / "runs").read_text())

    here(compiler("/no/such/file"))
    assert (compilations(), compilations()) == (1, 1)
    (verdict,) = tmp_path.glob("cache/*.verdict")
    os.utime(verdict, (0, time.time() - 7200))
    assert (compilations(), compilations()) == (2, 2)
    os.utime(tmp_path / "compiler", (0, 0))
    assert compilations() == 3
    verdict.write_text(verdict.read_text()[:20])
    assert compilations() == 4


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"SIMGPU_DEVICES": "0"}, "no GPU"),
        ({"SIMGPU_MIB": "64"}, "full"),
        ({"CXX": "no-such-compiler"}, "no-such-compiler"),
    ],
)
def test_a_passing_obstacle_leaves_no_verdict(here, compiler, tmp_path, variables, reason):
    here(compiler(__file__) | variables)
    assert reason in as_a_new_rank().reason
    assert not list(tmp_path.glob("cache/*.verdict"))


@pytest.mark.parametrize("build", [shim.build, shim._build_for_cpu])
def test_a_damaged_shim_is_compiled_again(monkeypatch, compiler, real_shim, tmp_path, build):
    monkeypatch.setenv("TESSALLOC_COMPILE_SHIMS", "1")
    for name, value in compiler(real_shim).items():
        monkeypatch.setenv(name, value)
    path = build()
    whole = path.read_bytes()
    middle = len(whole) // 2
    zeroed = whole[:middle] + bytes(len(whole) - middle)
    for damaged in (b"", whole[:20], whole[:middle], whole[:-1], zeroed):
        path.write_bytes(damaged)
        assert build().read_bytes() == whole
    build()
    assert len((tmp_path / "runs").read_text()) == 6

    path.write_bytes(b"")
    monkeypatch.setenv("CXX", "false")
    with pytest.raises(TessallocError, match=r"compiling for torch .* failed"):
        build()
