"""What a SharedList's records take, and what becomes of them in a checkpoint."""

import argparse
import copy
import io
import json
import math
import pickle
import sys
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

from conftest import run
from programs import succeeded
from tessalloc import SharedList, TessallocError

TABLE = torch.arange(300 * 256.0).view(300, 256)


class Labelled(torch.Tensor):
    pass


def labelled(row):
    row = row.as_subclass(Labelled)
    row.label = "cat"
    return row


def itemsize(view):
    return view.element_size() if torch.is_tensor(view) else view.itemsize


VIEWS = {
    "rows": lambda: TABLE,
    "columns": lambda: TABLE.T,
    "every other": lambda: TABLE.view(150, 512)[:, ::2],
    "parameters": lambda: map(torch.nn.Parameter, TABLE),
    "a subclass": lambda: map(labelled, TABLE),
    "with gradients": lambda: TABLE.clone().requires_grad_(),
    "bfloat16": lambda: TABLE.bfloat16().view(150, 512),
    "conjugates": lambda: torch.complex(TABLE, TABLE).conj(),
    "NumPy rows": lambda: TABLE.numpy(),
    "NumPy columns": lambda: TABLE.numpy().T,
}


@pytest.mark.parametrize("kind", VIEWS)
def test_views_take_about_their_own_size_wherever_they_are(kind):
    views = list(VIEWS[kind]())
    shared = SharedList({"x": (argparse.Namespace(view=view),)} for view in views)
    assert shared.nbytes < 1.3 * sum(math.prod(view.shape) * itemsize(view) for view in views)
    for view, record in zip(views, shared, strict=True):
        read = record["x"][0].view
        assert (type(read), read.dtype, read.shape) == (type(view), view.dtype, view.shape)
        assert (read == view).all()
        for attribute in ("requires_grad", "label"):
            assert getattr(read, attribute, None) == getattr(view, attribute, None)


def test_tensors_of_every_shape_come_back_as_fresh_copies():
    image = TABLE.view(10, 3, 10, 256).contiguous(memory_format=torch.channels_last)[:1]
    repeated = TABLE[5].expand(1000, 256)
    tensors = [image, repeated, TABLE[3, 4], TABLE[:0], TABLE[2] > 600, TABLE[:1].to_sparse()]
    shared = SharedList(tensors)
    for tensor, read in zip(tensors, shared, strict=True):
        assert read.layout == tensor.layout and torch.equal(read.to_dense(), tensor.to_dense())
    assert shared[0].is_contiguous(memory_format=torch.channels_last)
    assert SharedList([repeated]).nbytes < 1500
    shared[0].zero_().resize_(1 << 16)
    assert torch.equal(shared[0], image)
    first, second = SharedList([(image, image)])[0]
    assert first is second


def test_a_message_is_a_reference_and_a_copy_shares_the_records():
    shared, stream = SharedList(range(50_000)), io.BytesIO()
    ForkingPickler(stream).dump(shared)
    for message in (stream.getvalue(), ForkingPickler.dumps(shared)):
        assert len(message) < 400 and pickle.loads(message)._pack is shared._pack
    assert copy.deepcopy(shared)._pack is copy.copy(shared)._pack is shared._pack
    shared.release_pickles()


def test_every_other_pickle_holds_the_records_after_the_job(script, tmp_path):
    job = script("""
        import pathlib, pickle, tessalloc

        records = tessalloc.SharedList(range(1000))
        with open("dump", "wb") as file:
            pickle.dump(records, file)
        pathlib.Path("dumps").write_bytes(pickle.dumps(records))
        pathlib.Path("in Python").write_bytes(pickle._dumps(records))
    """)
    succeeded(run(sys.executable, job, cwd=tmp_path))
    for name in ("dump", "dumps", "in Python"):
        records = pickle.loads((tmp_path / name).read_bytes())
        assert isinstance(records, SharedList) and records == list(range(1000))


@pytest.mark.parametrize("is_zipped", [True, False])
def test_torch_load_reads_a_checkpoint_by_default_without_tessalloc(script, tmp_path, is_zipped):
    records = [{"path": "a.jpg", "box": TABLE[0, :2]}, {"path": "b.jpg", "box": TABLE[1, :2]}]
    shared = SharedList(records)
    saved = {"before": TABLE[2, :1].clone(), "records": shared, "again": shared}
    torch.save(saved, tmp_path / "saved", _use_new_zipfile_serialization=is_zipped)
    assert b"tessalloc" not in (tmp_path / "saved").read_bytes()
    job = script("""
        import json, sys, torch
        loaded = torch.load("saved", weights_only=sys.argv[1] == "True")
        assert "tessalloc" not in sys.modules and loaded.pop("again") is loaded["records"]
        print(json.dumps(loaded, default=torch.Tensor.tolist))
    """)
    expected = [{"path": "a.jpg", "box": [0, 1]}, {"path": "b.jpg", "box": [256, 257]}]
    found = json.loads(succeeded(run(sys.executable, job, is_zipped, cwd=tmp_path)))
    assert found == {"before": [512], "records": expected}


@pytest.mark.parametrize("weights_only", [True, False])
def test_a_checkpoint_that_holds_only_a_reference_gives_its_weights(monkeypatch, weights_only):
    from tessalloc.shared import pack, saving

    reference = (pack._find, ("/memfd:tessalloc-0 (deleted)", 1, 3))
    file = io.BytesIO()
    with monkeypatch.context() as earlier_release:
        earlier_release.delitem(saving._kinds, SharedList)
        earlier_release.setattr(pack.Pack, "__reduce__", lambda _: reference)
        torch.save({"weights": TABLE, "records": SharedList([1])}, file)
    for _ in range(2):  # what was loaded can be saved again
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)
        assert torch.equal(loaded["weights"], TABLE)
        with pytest.raises(TessallocError, match="gone"):
            loaded["records"][0]
        file = io.BytesIO()
        torch.save(loaded, file)


def test_weights_only_still_refuses_a_record_that_runs_code():
    file = io.BytesIO()
    torch.save(SharedList([np.sum]), file)
    with pytest.raises(pickle.UnpicklingError, match=r"numpy\.sum"):
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
