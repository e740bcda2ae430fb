"""Each format that a release has written still opens whole. Those releases wrote these files."""

import json
import pickle
from pathlib import Path

import pytest
import torch

from conftest import cli
from programs import succeeded
from tessalloc.host import curves
from tessalloc.traces import replay

STORED = Path(__file__).with_name("data") / "stored"


@pytest.mark.parametrize("version", [1, 2])
def test_a_recorded_trace(version):
    """A weight of 4 MiB, and three steps with a tensor of 8, 16 and 24 MiB."""
    path = STORED / f"version_{version}.trace"
    assert path.read_bytes()[8] == version
    found = json.loads(succeeded(cli("replay", path, "--json")))
    assert (found["fits"], found["steps"], found["peak_live_bytes"]) == (True, 3, 28 << 20)


def test_a_host_log_beside_its_trace():
    trace = STORED / "version_2.trace"
    found = curves.beside(trace, replay.load(trace).observed.run)
    rows = trace.with_suffix(".trace.host").read_text().splitlines()[1:]
    assert found.samples == list(map(json.loads, rows)) != []


@pytest.mark.parametrize("name", ["shared_list.pickle", "shared_list.ckpt"])
def test_a_shared_list(name):
    path = STORED / name
    is_pickle = path.suffix == ".pickle"
    found = pickle.loads(path.read_bytes()) if is_pickle else torch.load(path)
    assert found["epoch"] == 7
    records = [(each["name"], each["boxes"].tolist()) for each in found["records"]]
    assert records == [(f"image {index}", list(range(index, index + 4))) for index in range(3)]
