"""Files past the limits in docs/replay.md are refused by name, and those within them load."""

import gzip
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from conftest import cli
from tessalloc._native import core
from tessalloc.traces import replay

START = b"\x80\x04"


def doubled(times):
    """Each tuple holds the previous one twice."""
    return b")" + b"2\x86" * times


def shared(segments, blocks):
    segment = {"address": 0, "blocks": [{"size": 512, "state": "inactive"}] * blocks}
    return pickle.dumps({"segments": [segment] * segments, "note": "x" * 10_000})


def circular():
    segments = []
    segments.append(segments)
    return pickle.dumps({"segments": segments})


REFUSED = {
    "nested key": (lambda: START + b"})" + b"\x85" * 400_000 + b"K\x01s.", "100 levels"),
    "nested lists": (lambda: START + b"]" * 400_000 + b"a" * 399_999 + b".", "100 levels"),
    "nested marks": (lambda: START + b"(" * 400_000 + b"t" * 400_000 + b".", "100 levels"),
    "doubling key": (lambda: START + b"}" + doubled(60) + b"Ns.", "shared references"),
    "repeated key": (lambda: START + b"}(" + doubled(12) + b"q\0N" + b"h\0N" * 9 + b"u.", "keys"),
    "colliding keys": (lambda: pickle.dumps(dict.fromkeys(range(10_001))), "10,000"),
    "shared blocks": (lambda: shared(20_000, 20_000), "shared references"),
    "shared records": (lambda: shared(1100, 1100), "1,211,100 records"),
    "circle": (circular, "contains itself"),
    "far memo": (lambda: START + b"Nr\xff\xff\xff\x7f.", "memo"),
    "containers": (lambda: START + b"(" + b"\x8f" * 2_000_000 + b"l.", "one container for"),
    "long bytearray": (lambda: START + b"\x96" + (1 << 40).to_bytes(8, "little"), "cut short"),
    "opcode across frames": (lambda: START + b"\x95\x02" + bytes(7) + b"J\0\0\0\0.", "damaged"),
    "gzipped pickle": (lambda: gzip.compress(START) + gzip.compress(b"N" * 2**24) * 999, "200"),
    "gzipped text": (lambda: gzip.compress(b"m step\n" * 2**21) * 999, "200 times"),
    "empty lines": (lambda: b"\n" * (4 << 20), "lines without an event"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_a_file_past_a_limit_is_refused(tmp_path, kind):
    make, limit = REFUSED[kind]
    (tmp_path / "input").write_bytes(make())
    result = cli("replay", "input", cwd=tmp_path, timeout=120)
    assert result.returncode == 2
    assert limit in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("beginning", [START, b"a 1 512 0\n"])
def test_a_huge_file_is_refused_unread(tmp_path, beginning):
    with (tmp_path / "input").open("wb") as file:
        file.write(beginning)
        file.truncate((2 << 30) + 1)
    with pytest.raises(ValueError, match="limit of 2 GiB"):
        replay.load(tmp_path / "input")


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_snapshot_whose_entries_share_a_deep_stack_loads(tmp_path, protocol):
    frames = [{"filename": f"{line}.py", "line": line, "name": "f" * 300} for line in range(200)]
    history = [
        {"action": "alloc", "addr": (127 << 40) + 512 * index, "size": 512, "frames": frames}
        for index in range(30_000)
    ]
    snapshot = {"segments": [], "device_traces": [history], "pool_id": (0, 0)}
    (tmp_path / "input").write_bytes(gzip.compress(pickle.dumps(snapshot, protocol), 1))
    assert replay.load(tmp_path / "input").peak_live_bytes == 30_000 * 512


def test_a_job_beyond_any_card_is_replayed_in_large_pages(tmp_path):
    (tmp_path / "input").write_text(f"a 0 {2**43} 0\n")
    result = replay.replay(replay.load(tmp_path / "input"), 2**44)
    assert result["fits"] and result["driver_calls"] < 3 * 2**13


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
plain_data = st.recursive(
    scalars,
    lambda items: (
        st.lists(items)
        | st.lists(items).map(tuple)
        | st.dictionaries(scalars, items)
        | st.frozensets(scalars)
        | st.sets(scalars)
    ),
    max_leaves=20,
)


@given(plain_data, st.integers(2, 5))
def test_plain_data_passes_the_check_and_half_of_it_does_not(value, protocol):
    check, data = core.library().tessalloc_check_pickle, pickle.dumps([value, value], protocol)
    assert check(data, len(data)) == core.OK
    if protocol >= 4:  # before it, sets and bytes name a global, where the check stops
        assert check(data, len(data) // 2) == core.INVALID_ARGUMENT
