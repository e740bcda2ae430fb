"""What the route lacks, as docs/compatibility.md lists it."""

import re
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.multiprocessing

import simgpu
import tessalloc
from in_torch.helpers import capture, empty
from tessalloc._adapters.torch import toolchain, versions
from tessalloc._adapters.torch.pluggable import refusals

MANUAL = (simgpu.ROOT / "docs/compatibility.md").read_text()


def graph_trees():
    from torch._inductor import cudagraph_trees

    assert cudagraph_trees.cudagraphify_impl(len, [], [], device_index=0) is len


def mem_pool():
    with torch.cuda.use_mem_pool(torch.cuda.MemPool()):
        empty(512)


def sanitizer():
    (getattr(torch._C, "_activate_gpu_trace", None) or torch._C._activate_cuda_trace)()


def offloading():
    with tessalloc.configure(offload="auto"):
        before, x = tessalloc.stats()["offload_sent_bytes"], empty(0).new_empty(100 << 20).half()
        loss = x.requires_grad_().neg().sin().sum()
        empty(700 << 20)
        assert tessalloc.stats()["offload_sent_bytes"] > before and loss.requires_grad


# By the name in the manual's table: the torch that brought it, and a use of it.
USES = {
    "offloading": ("2.0", offloading),
    "CUDA graphs": ("2.0", lambda: capture(lambda: empty(512).zero_())),
    "CUDA graph trees": ("2.1", graph_trees),
    "torch.cuda.MemPool": ("2.5", mem_pool),
    "memory snapshots and history": ("2.0", torch.cuda.memory_snapshot),
    "sharing CUDA tensors between processes": ("2.0", lambda: ForkingPickler.dumps(empty(512))),
    "the CUDA sanitizer": ("2.0", sanitizer),
}


def manuals_column():
    text = MANUAL.partition("\n## Features\n")[2]
    header, _, *rows = (
        line.split("|")[1:-1] for line in re.findall(r"^\|.*", text.partition("\n#")[0], re.M)
    )
    firsts = [toolchain.release(cell) for cell in header[1:] if "pluggable" in cell]
    column = sum(first <= toolchain.release(torch.__version__) for first in firsts)
    return {re.sub(r"`|:.*", "", row[0]).strip().lower(): row[column].strip() for row in rows}


def test_the_manuals_table_and_the_doctor_list_the_same():
    lacking = [name for name, cell in manuals_column().items() if not cell.startswith("yes")]
    assert sorted(lacking) == sorted(map(str.lower, refusals.lacking()))


def test_the_manual_lists_the_tested_versions():
    assert f"| Pluggable | {', '.join(versions.PLUGGABLE)} |" in MANUAL


@pytest.mark.parametrize("name", USES)
def test_each_feature_works_or_is_left_out_or_refused_as_the_manual_says(name, capfd):
    since, use = USES[name]
    if torch.__version__ < since:
        pytest.skip(f"new in torch {since}")
    cell = manuals_column()[name.lower()]
    if cell.startswith(("yes", "left out")):
        use()
        assert (f"cannot serve {name} " in capfd.readouterr().err) == cell.startswith("left out")
        return
    with pytest.raises(tessalloc.TessallocError, match=f"cannot serve {name} .*device:off"):
        use()
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


def test_a_job_that_records_its_history_goes_on():
    torch.cuda.memory._record_memory_history(True)
    empty(512)
    assert torch.cuda.memory._snapshot()["segments"] == []
    torch.cuda.memory._record_memory_history(False)


@pytest.mark.skipif(torch.__version__ < "2.5", reason="new in torch 2.5")
def test_a_pool_with_an_allocator_of_its_own_is_refused():
    with pytest.raises(tessalloc.TessallocError, match="own allocator"):
        torch.cuda.MemPool(object())


def test_a_tensor_from_another_process_is_refused():
    with pytest.raises(tessalloc.TessallocError, match=r"tensor\.cpu\(\)"):
        torch.UntypedStorage._new_shared_cuda(0, b"", 0, 0, b"", 0, b"", False)
