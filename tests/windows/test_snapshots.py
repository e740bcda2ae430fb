"""The process that reads a snapshot, and its limits. Wine enforces no job object's limit."""

import io
import subprocess
import sys

import pytest

from tessalloc.traces import snapshot_process

REFUSED = {
    "a global": (b"cos\nmkdir\n.", r"refers to os\.mkdir"),
    "a key that doubles": (b"})" + b"2\x86" * 60 + b"Ns.", "longer than the limit"),
    "a nested key": (b"})" + b"\x85" * 2_000_000 + b"K\x01s.", "the limit"),
    "a long bytearray": (b"\x96" + (1 << 50).to_bytes(8, "little"), "more memory than the limit"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_a_bad_snapshot_is_refused_with_its_cause(kind):
    data, cause = REFUSED[kind]
    with pytest.raises(ValueError, match=cause):
        snapshot_process.read(io.BytesIO(b"\x80\x04" + data), None)


def test_the_reader_joins_a_job_object_with_its_limit():
    source = """if True:
        import win32job
        from tessalloc._os import confinement

        def spy(job, kind, limits, set_limits=win32job.SetInformationJobObject):
            set_limits(job, kind, limits)
            jobs.append(job)
            print(limits["ProcessMemoryLimit"] >> 30)

        jobs, win32job.SetInformationJobObject = [], spy
        confinement.limit_memory(5 << 30)
        print(win32job.IsProcessInJob(-1, *jobs))
    """
    assert subprocess.check_output([sys.executable, "-c", source]).split() == [b"5", b"True"]
