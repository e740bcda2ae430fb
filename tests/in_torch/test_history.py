import ctypes
import json
import pickle

import pytest
import torch
from torch.cuda import _memory_viz
from torch.cuda.memory import _record_memory_history, _snapshot

import probes
from helpers import MIB, churn, empty, fill_device, gpu, since
from tessalloc import cli

Tracker = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t)


def make_a_named_tensor():
    return empty(311 * 411)


def actions(snapshot):
    return [entry["action"] for entry in snapshot["device_traces"][0]]


def block_of(tensor):
    blocks = (block for segment in _snapshot()["segments"] for block in segment["blocks"])
    return next(block for block in blocks if block["address"] == tensor.data_ptr())


@pytest.fixture
def eventful():
    """A history with remapping, a flush, a pool, a graph, an OOM and a recorded block."""
    _record_memory_history(stacks="python")
    kept = [make_a_named_tensor(), empty(100)]
    churn()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        kept.append(empty(70 * MIB)[:MIB].clone())
        graph.capture_end()
    with torch.cuda.use_mem_pool(torch.cuda.MemPool()):
        kept.append(empty(5 * MIB))
    torch.cuda.empty_cache()
    gpu.simgpu_hold_work(1)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        kept[0].zero_()
    empty(7 * MIB).record_stream(side)
    return _snapshot(), torch.cuda.memory_stats()


def test_a_snapshot_agrees_with_the_statistics(eventful):
    snapshot, stats = eventful
    segments = snapshot["segments"]
    for key, field in (("reserved", "total"), ("allocated", "allocated"), ("active", "active")):
        total = sum(segment[f"{field}_size"] for segment in segments)
        assert total == stats[f"{key}_bytes.all.current"]
    for segment in segments:
        assert sum(block["size"] for block in segment["blocks"]) == segment["total_size"]
    states = {block["state"] for segment in segments for block in segment["blocks"]}
    assert states == {"active_allocated", "active_pending_free", "inactive"}


def test_the_trace_undoes_the_snapshot_as_the_viewer_does(eventful):
    snapshot, _ = eventful
    segments = {
        (segment["address"] + offset, segment["stream"])
        for segment in snapshot["segments"]
        for offset in range(0, segment["total_size"], 2 * MIB)
        if segment["address"]
    }
    for entry in reversed(snapshot["device_traces"][0]):
        if entry["action"].startswith("segment"):
            starts = range(entry["addr"], entry["addr"] + entry["size"], 2 * MIB)
            pages = {(start, entry["stream"]) for start in starts}
            arrived = entry["action"] in ("segment_map", "segment_alloc")
            assert pages <= segments if arrived else pages.isdisjoint(segments)
            segments ^= pages
    assert segments == set()
    assert {"segment_map", "segment_unmap", "segment_alloc", "oom"} <= set(actions(snapshot))


def test_pytorchs_viewers_render_a_dump_and_replay_reads_it(
    eventful, tmp_path, capsys, monkeypatch
):
    path = tmp_path / "dump.pickle"
    path.write_bytes(pickle.dumps(eventful[0]))
    dump = pickle.loads(path.read_bytes())
    assert "total_reserved" in _memory_viz.segsum(dump)
    assert "raise OutOfMemoryError" in _memory_viz.trace(dump)
    for flame_graph in (_memory_viz.segments, _memory_viz.memory):
        assert "make_a_named_tensor" in flame_graph(dump, format_flamegraph=str)
    for page in (_memory_viz.trace_plot, _memory_viz.segment_plot):
        assert "add_local_files" in page(dump)
    monkeypatch.setattr("sys.argv", ["tessalloc", "replay", str(path), "--json"])
    assert cli.main() == 0
    assert json.loads(capsys.readouterr().out)["peak_live_bytes"] > 1000 * MIB


def test_stacks_and_their_levels():
    before = make_a_named_tensor()
    _record_memory_history("state", stacks="python")
    tensor = make_a_named_tensor()
    assert block_of(before)["frames"] == []
    assert "make_a_named_tensor" in [frame["name"] for frame in block_of(tensor)["frames"]]

    for context, freer in (("alloc", "make_a_named_tensor"), ("all", "<lambda>")):
        _record_memory_history(context=context, stacks="python", clear_history=True)
        tensors = [make_a_named_tensor()]
        (lambda owner: owner.clear())(tensors)
        entry = _snapshot()["device_traces"][0][-1]
        assert (entry["action"], entry["size"]) == ("free_completed", 311 * 411)
        assert freer in [frame["name"] for frame in entry["frames"][:2]]


def test_the_history_is_bounded_timed_and_can_be_stopped():
    _record_memory_history(max_entries=5, stacks="python")
    for size in range(1, 20):
        empty(size)
    trace = _snapshot()["device_traces"][0]
    assert [entry["size"] for entry in trace] == [18, 18, 19, 19, 19]
    assert 0 <= trace[-1]["time_us"] - trace[0]["time_us"] < 60e6
    assert torch._C._cuda_isHistoryEnabled()
    _record_memory_history(None)
    empty(1)
    assert _snapshot()["device_traces"] == [[], []]


def test_metadata_and_annotations():
    _record_memory_history(stacks="python", global_record_annotations=True)
    torch.cuda.memory._set_memory_metadata("phase one")
    with torch.profiler.record_function("forward"):
        empty(1)
    assert torch.cuda.memory._get_memory_metadata() == "phase one"
    torch.cuda.memory._set_memory_metadata("")
    snapshot = _snapshot()
    assert snapshot["device_traces"][0][-1]["user_metadata"] == "phase one"
    assert [note["name"] for note in snapshot["external_annotations"]] == ["forward"] * 2


@since("2.14")
def test_skipped_actions_and_notes_on_live_blocks():
    _record_memory_history(stacks="python", skip_actions=["alloc", "segment_map"])
    tensor = make_a_named_tensor()
    torch.cuda.memory._annotate_tensor(tensor, "weights")
    (entry,) = _snapshot()["device_traces"][0]
    assert (entry["action"], entry["user_metadata"]) == ("annotate", "weights")
    assert "make_a_named_tensor" in str(torch.cuda.memory._allocation_traceback(tensor.data_ptr()))


def test_an_oom_observer_can_take_a_snapshot():
    seen = []
    torch._C._cuda_attach_out_of_memory_observer(lambda *_: seen and seen.append(_snapshot()))
    _record_memory_history(stacks="python")
    seen.append(None)
    fill_device(400 * MIB)
    oom = seen[1]["device_traces"][0][-1]
    seen.clear()
    assert (oom["action"], oom["size"], oom["device_free"]) == ("oom", 400 * MIB, 224 * MIB)


def test_the_profiler_sees_memory():
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        empty(3 * MIB)
        with pytest.raises(torch.OutOfMemoryError):
            empty(2000 * MIB)
    events = profile.profiler.kineto_results.events()
    assert [event.nbytes() for event in events if event.name() == "[memory]"] == [3 * MIB, -3 * MIB]
    assert "[OutOfMemory]" in [event.name() for event in events]


def test_a_trace_tracker_and_the_segment_sizes():
    seen = []

    @Tracker
    def track(action, _address, size):
        if seen:
            seen.append((action, size))

    probe = probes.load("c10_probe")
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(track))  # a tracker cannot be detached
    probe.attach_tracker(track)
    seen.append(None)
    empty(3 * MIB)
    assert probe.expandable_bytes() == 4 * MIB
    torch.cuda.empty_cache()
    allocated, requested, completed, mapped, unmapped = 0, 1, 2, 5, 6
    assert seen[1:] == [
        (mapped, 4 * MIB),
        *((action, 3 * MIB) for action in (allocated, requested, completed)),
        (unmapped, 4 * MIB),
    ]
    seen.clear()
