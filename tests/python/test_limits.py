"""Files past the limits in docs/formats.md are refused by name, and those within them load."""

import gzip
import pickle

import pytest

from conftest import cli
from tessalloc._native import core
from tessalloc.traces import replay

START = b"\x80\x04"
TIME, MEMORY = "longer than the limit", "more memory than the limit"


def doubled(times):
    """Each tuple holds the previous one twice."""
    return b")" + b"2\x86" * times


def shared(segments, blocks):
    segment = {"address": 0, "blocks": [{"size": 512, "state": "inactive"}] * blocks}
    return pickle.dumps({"segments": [segment] * segments, "note": "x" * 10_000})


def colliding():
    """Numbers that all have one hash."""
    keys = (pickle.dumps(index * (2**61 - 1), 2)[2:-1] for index in range(200_000))
    return START + b"}(" + b"N".join(keys) + b"Nu."


def circular():
    segments = []
    segments.append(segments)
    return pickle.dumps({"segments": segments})


REFUSED = {
    "nested key": (lambda: START + b"})" + b"\x85" * 2_000_000 + b"K\x01s.", "limit of its stack"),
    "nested lists": (lambda: START + b"]" * 400_000 + b"a" * 399_999 + b".", "list of records"),
    "nested marks": (lambda: START + b"(" * 400_000 + b"t" * 400_000 + b".", "not a PyTorch"),
    "doubling key": (lambda: START + b"}" + doubled(60) + b"Ns.", TIME),
    "colliding keys": (colliding, TIME),
    "shared blocks": (lambda: shared(20_000, 20_000), TIME),
    "circle": (circular, "list of records"),
    "far memo": (lambda: START + b"Nr\xff\xff\xff\x7f.", MEMORY),
    "containers": (lambda: START + b"(" + b"\x8f" * 4_000_000 + b"l.", MEMORY),
    "long bytearray": (lambda: START + b"\x96" + (1 << 40).to_bytes(8, "little"), MEMORY),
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


def test_a_snapshot_may_not_take_more_than_is_free(tmp_path, monkeypatch):
    (tmp_path / "input").write_bytes(START + b"(" + b"\x8f" * 4_000_000 + b"l.")
    monkeypatch.setattr(core, "host_limits", lambda: [core.HostLimit(300 << 20, 0, 0)])
    with pytest.raises(ValueError, match=r"limit of 296\.\d+ MiB, which is all that is free"):
        replay.load(tmp_path / "input")


def test_the_reader_is_not_misled_by_its_surroundings(script, tmp_path, monkeypatch):
    """A module beside the snapshot is as little to be trusted as the snapshot."""
    script("raise SystemExit('ran')", "pickle.py")
    (tmp_path / "site").mkdir()
    script("print('customized')", "site/sitecustomize.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    history = [{"action": "alloc", "addr": 512, "size": 700}]
    (tmp_path / "input").write_bytes(pickle.dumps({"device_traces": [history]}))
    assert replay.load(tmp_path / "input").peak_live_bytes == 700
