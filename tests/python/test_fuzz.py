"""Damaged files give a recording or a message that names them, and never anything else."""

import gzip
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tessalloc.host import curves
from tessalloc.traces import replay

TEXT = b"a 1 4096 0\na 2 3000000 7\nr 2 0\nm step\nf 1\n# note\nf 2\nm epoch\n"
HISTORY = [
    {"action": action, "addr": address, "size": 4096, "stream": 0}
    for action, address in (("alloc", 512), ("alloc", 8192), ("free_completed", 512))
]
SEGMENT = {"device": 0, "address": 512, "stream": 0, "total_size": 1 << 21, "blocks": []}
SNAPSHOT = pickle.dumps({"segments": [SEGMENT], "device_traces": [HISTORY]})
HOST = b'{"tessalloc_host": 1, "run": 7}\n{"warning": "x"}\n' + (
    b'{"seconds": 1, "main": 1, "workers": 2, "slack": 3, "page_cache": 4, "shm": 5, "limit": 6}\n'
)
PIECES = [b"", b"-1", b"9" * 30, b"\n", b",", b"\0", b"[", b"null", b"1e999", b"NaN"]
edits = st.lists(
    st.tuples(
        st.integers(0, 400), st.integers(0, 4), st.sampled_from(PIECES) | st.binary(max_size=3)
    ),
    max_size=4,
)


def mangled(data, changes):
    for at, length, new in changes:
        at %= len(data) + 1
        data = data[:at] + new + data[at + length :]
    return data


def check_mangled_trace(path, sound, changes):
    path.write_bytes(mangled(sound, changes))
    try:
        recording = replay.load(path)
    except ValueError as error:
        assert changes and str(error).startswith(str(path))
        assert "status" not in str(error) and "longer than the limit" not in str(error)
    else:
        assert replay.replay(recording, 1 << 30)["fits"] or recording.peak_live_bytes > 1 << 29


@pytest.mark.parametrize("sound", [TEXT, gzip.compress(TEXT, mtime=0)], ids=["text", "gzip"])
@settings(max_examples=400)
@given(changes=edits)
def test_a_mangled_trace(tmp_path_factory, sound, changes):
    check_mangled_trace(tmp_path_factory.getbasetemp() / "mangled", sound, changes)


@settings(max_examples=150)  # since each starts a process
@given(edits)
def test_a_mangled_snapshot(tmp_path_factory, changes):
    check_mangled_trace(tmp_path_factory.getbasetemp() / "mangled", SNAPSHOT, changes)


@settings(max_examples=400)
@given(edits)
def test_a_mangled_record_of_the_host(tmp_path_factory, changes):
    path = tmp_path_factory.getbasetemp() / "mangled.host"
    path.write_bytes(mangled(HOST, changes))
    try:
        samples = curves.read(path).samples
    except ValueError as error:
        assert changes and str(error).startswith(str(path))
    else:
        assert all(0 <= value < 2**64 for sample in samples for value in sample.values())
