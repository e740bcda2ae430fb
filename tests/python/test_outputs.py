"""--record and -o lose nothing, and no trouble with their files harms a job."""

import contextlib
import os
import resource
import signal
import subprocess
import sys

import pytest

import simgpu
from conftest import cli, run
from programs import succeeded
from tessalloc import replay, report
from tessalloc.host import curves

# Through the C API, which starts in a fraction of torch's time. It runs each line of its input.
JOB = """
    import ctypes, faulthandler, os, signal, sys
    from tessalloc._native import core as native

    class Stream(ctypes.Structure):
        _fields_ = [("handle", ctypes.c_void_p), ("device", ctypes.c_int), ("flag", ctypes.c_int)]

    library, core = native.library(), native.create("")
    native.record_if_asked(core)

    def allocate(count, size=512):
        for _ in range(count):
            block = ctypes.c_void_p()
            request = ctypes.c_size_t(size), Stream(None, 0, 1), ctypes.byref(block)
            native.check(library.tessalloc_allocate(core, *request))

    for line in sys.stdin:
        exec(line)
        print("done", flush=True)
"""
OLD_TRACE = b"\x89TESSTRC" + (1).to_bytes(8, "little") + bytes(range(1, 17))
OLD_REPORT = (
    "<!DOCTYPE html>\n<html lang=en><meta charset=utf-8><meta name=viewport "
    'content="width=device-width">\n<title>Tessalloc: old.trace</title>'
)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture
def record(script, folder):
    def run_lines(lines, env=None, **options):
        arguments = ("run", "--record", folder / "job.trace", script(JOB))
        return cli(*arguments, input=lines, env=simgpu.environment() | (env or {}), **options)

    return run_lines


@pytest.fixture
def start(script, folder):
    """Starts a job, and returns a function that has it run a line."""
    command = [sys.executable, "-m", "tessalloc", "run", "--record", folder / "job.trace"]
    command.append(script(JOB, "waiting.py"))
    with contextlib.ExitStack() as jobs:

        def begin(**variables):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            environment = os.environ | simgpu.environment() | variables
            job = jobs.enter_context(subprocess.Popen(command, env=environment, **pipes))

            def tell(line):
                print(line, file=job.stdin, flush=True)
                assert job.stdout.readline() == "done\n"

            return tell

        yield begin


def live_bytes(trace):
    return replay.load(trace).peak_live_bytes


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("content", [b"precious", b"\x89", b"a 1 512 0\n", bytes(64)])
def test_record_refuses_another_kind_of_file(record, folder, content):
    (folder / "notes").write_bytes(content)
    (folder / "job.trace").symlink_to("notes")
    result = record("allocate(1)")
    assert (result.returncode, result.stdout) == (2, "")
    assert "job.trace exists and is no recorded trace" in result.stderr
    assert (folder / "notes").read_bytes() == content


@pytest.mark.parametrize("earlier", [(b"", b""), (OLD_TRACE, b'{"tessalloc_host": 1, "run": 7}\n')])
def test_record_replaces_empty_files_and_its_own(record, folder, earlier):
    for name, content in zip(("job.trace", "job.trace.host"), earlier, strict=True):
        (folder / name).write_bytes(content)
    succeeded(record("allocate(3)"))
    assert names(folder) == ["job.trace", "job.trace.host"]
    recording = replay.load(folder / "job.trace")
    assert recording.peak_live_bytes == 1536
    assert curves.read(folder / "job.trace.host").run == recording.observed.run


def test_derived_names_pass_over_what_is_not_ours(record, folder):
    theirs = ("job.rank1.trace", "job.trace.rank1.host", "notes")
    for name in theirs:
        (folder / name).write_text("precious")
    (folder / "job.rank1.2.trace").symlink_to("notes")
    os.mkfifo(folder / "job.rank1.3.trace")
    os.mkfifo(folder / "job.2.trace.rank1.host")
    result = record("allocate(3)", {"RANK": "1"})
    succeeded(result)
    assert result.stderr.count("so it is kept") == 5
    assert [(folder / name).read_text() for name in theirs] == ["precious"] * 3
    trace = folder / "job.rank1.4.trace"
    assert curves.beside(trace, replay.load(trace).observed.run)


def test_the_c_api_keeps_a_file_that_is_no_trace(script, folder):
    (folder / "notes.txt").write_text("precious")
    lines = "library.tessalloc_record(core, b'notes.txt', 0); allocate(2)"
    result = run(sys.executable, script(JOB), input=lines, env=simgpu.environment(), cwd=folder)
    succeeded(result)
    assert "notes.txt is no recorded trace" in result.stderr
    assert (folder / "notes.txt").read_text() == "precious"
    assert live_bytes(folder / "notes.2.txt") == 1024


@pytest.mark.parametrize(
    ("variables", "traces", "records"),
    [
        ([{}, {}], ["job.trace", "job.2.trace"], ["job.trace.host", "job.2.trace.host"]),
        (
            [{"RANK": "0"}, {"RANK": "1"}],
            ["job.rank0.trace", "job.rank1.trace"],
            ["job.trace.rank0.host", "job.trace.rank1.host"],
        ),
        (
            [{"SLURM_PROCID": "0"}, {"SLURM_PROCID": "1"}],
            ["job.trace", "job.rank1.trace"],
            ["job.trace.host", "job.trace.rank1.host"],
        ),
    ],
)
def test_jobs_and_ranks_with_one_name_keep_apart(start, folder, variables, traces, records):
    jobs = []
    for each in variables:
        jobs.append(start(**each))
        jobs[-1]("allocate(1)")
    for tell, count in zip(jobs, (999, 1999), strict=True):
        tell(f"allocate({count})")
    assert names(folder) == sorted(traces + records)
    assert [live_bytes(folder / name) for name in traces] == [512_000, 1_024_000]
    runs = [replay.load(folder / name).observed.run for name in traces]
    assert runs == [curves.read(folder / name).run for name in records]
    assert [curves.beside(folder / traces[0], run).run for run in runs] == runs


@pytest.mark.parametrize(
    "handler",
    [
        "pass",
        "faulthandler.enable()",
        "signal.signal(signal.SIGBUS, signal.SIG_DFL); library.tessalloc_end_step(core, 0, None)",
    ],
)
@pytest.mark.parametrize("content", [b"", b"precious" * 100_000], ids=["emptied", "overwritten"])
def test_a_job_outlives_its_trace(record, folder, handler, content):
    trace = folder / "job.trace"
    change = f"open({str(trace)!r}, 'wb').write({content[:8]!r} * 100_000)"
    result = record(f"allocate(10)\n{handler}\n{change}\nallocate(40_000)")
    assert succeeded(result) == "done\n" * 4
    assert result.stderr.count("ends here, and the job goes on") == 1
    assert trace.read_bytes() == content


def test_a_job_outlives_the_deletion_of_its_files(record, folder):
    remove = f"import shutil; shutil.rmtree({str(folder)!r})"
    assert succeeded(record(f"allocate(10)\n{remove}\nallocate(40_000)")) == "done\n" * 3


@pytest.mark.parametrize("handler", ["pass", "signal.signal(signal.SIGBUS, signal.SIG_DFL)"])
def test_a_killed_job_leaves_every_request(record, folder, handler):
    result = record(f"allocate(1)\n{handler}\nallocate(69_999)\nos.kill(os.getpid(), 9)")
    assert result.returncode == -signal.SIGKILL
    assert live_bytes(folder / "job.trace") == 70_000 * 512


@pytest.mark.parametrize(
    "cause",
    [
        "os.kill(os.getpid(), signal.SIGBUS)",
        "import mmap; file = os.memfd_create(''); os.ftruncate(file, 9); "
        "pages = mmap.mmap(file, 9); os.ftruncate(file, 0); pages[0]",
    ],
)
def test_the_jobs_own_bus_errors_reach_its_handler(record, cause):
    result = record(f"faulthandler.enable()\nallocate(1)\n{cause}")
    assert result.returncode == -signal.SIGBUS
    assert "Fatal Python error: Bus error" in result.stderr


def test_a_job_outlives_the_end_of_its_room(record, folder):
    limit = f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, (600_000, 600_000))"
    fatal = "signal.signal(signal.SIGXFSZ, signal.SIG_DFL)"
    steps = "for _ in range(70_000): library.tessalloc_end_step(core, 0, None)"
    result = record(f"allocate(1)\n{limit}; {fatal}\n{steps}\nallocate(1)")
    assert succeeded(result) == "done\n" * 4
    assert "ends here, and the job goes on: File too large" in result.stderr
    assert live_bytes(folder / "job.trace") == 512


def test_a_job_runs_when_its_files_cannot_be_made(record, folder):
    for name in ("job.trace", "job.trace.host"):
        (folder / name).symlink_to("missing/file")
    result = record("allocate(1)")
    assert succeeded(result) == "done\n"
    assert result.stderr.count("warning: cannot ") == 2


def test_the_hosts_record_stops_when_someone_else_writes_there(folder, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    writer = curves.Writer(folder / "job.trace", 7)
    (folder / "job.trace.host").write_text("precious")
    writer.add(warning="late")
    assert (folder / "job.trace.host").read_text() == "precious"


def test_report_finds_the_record_of_a_rank_without_a_gpu(folder, monkeypatch):
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        curves.Writer(folder / "job.trace", 7).add(warning=f"from rank {rank}")
    found = [curves.in_place_of(folder / name) for name in ("job.trace", "job.rank1.trace")]
    assert [each.warnings for each in found] == [["from rank 0"], ["from rank 1"]]
    (folder / "job.rank0.trace").write_bytes(OLD_TRACE)
    with pytest.raises(ValueError, match=r"each rank has its own trace, such as .*job\.rank0"):
        report.write(folder / "job.trace", folder / "page.html")


def test_a_report_replaces_only_a_report(script, folder):
    trace, page = script("a 1 512 0\n", "job.trace"), folder / "report.html"
    (folder / "link.html").symlink_to(page)
    for content in (b"<!DOCTYPE html>\n<title>My results</title>", OLD_TRACE):
        page.write_bytes(content)
        with pytest.raises(ValueError, match=r"link\.html exists and is no report"):
            report.write(trace, folder / "link.html")
        assert cli("report", trace, cwd=folder).returncode == 2
        assert page.read_bytes() == content
    for content in ("", OLD_REPORT):
        page.write_text(content)
        report.write(trace, folder / "link.html")
        assert "<title>Tessalloc: job.trace" in page.read_text()
    assert "<h1>job.trace</h1>" in succeeded(cli("report", trace, "-o", "/dev/stdout"))
