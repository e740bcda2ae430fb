"""Whole jobs on the pluggable route, each in a process of its own."""

import json
import re

import pytest
import torch
from starts import python, tessalloc

import simgpu
from programs import succeeded

MIB = 1 << 20
LAYERS = """
    import sys, torch
    from torch import nn
    layers = [m for _ in range(16) for m in (nn.Linear(1024, 1024, bias=False), nn.GELU())]
    model = nn.Sequential(*layers).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for epoch in range(2):
        for batch in torch.utils.data.DataLoader(range(3 * int(sys.argv[1])), int(sys.argv[1])):
            model(torch.empty(len(batch), 256, 1024, device="cuda")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
"""


def test_the_stream_checks_hold():
    found = tessalloc("run", simgpu.ROOT / "tests/gpu/streams.py", computing=1)
    assert list(json.loads(succeeded(found)).values()) == [True] * 9


def test_an_error_names_its_verdict_its_line_and_the_keeper(script):
    path = script("""
        import torch
        model, kept = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.GELU()).cuda(), []
        while True:
            kept.append(model(torch.empty(4096, 1024, device="cuda")).mean())
    """)
    said = tessalloc("run", path, mib=512).stderr
    assert re.search(r"OutOfMemoryError: CUDA out of memory.*\nVerdict: growth.*script.py:5", said)
    assert "by the list `kept`" in said and "saved activations" in said


@pytest.mark.parametrize(
    ("settings", "deed"), [("offload:auto", "offloaded up to"), ("spill:auto", "spilled up to")]
)
def test_a_job_beyond_the_card_finishes_and_its_trace_replays(script, tmp_path, settings, deed):
    trace, variables = tmp_path / "job.trace", {"TESSALLOC_CONF": f"summary:on,{settings}"}
    result = tessalloc("run", "--record", trace, script(LAYERS), 32, variables=variables, mib=1024)
    succeeded(result)
    assert "In 6 steps it" in result.stderr and deed in result.stderr
    assert "warning: only" not in result.stderr and "compiling" not in result.stderr
    replayed = json.loads(succeeded(tessalloc("replay", trace, "--json")))
    assert replayed["peak_live_bytes"] > 900 * MIB


@pytest.mark.skipif(torch.__version__ < "2.3", reason="its compiler does not run on every Python")
def test_a_job_that_asks_for_graph_trees_trains_without_them(script):
    path = script("""
        import torch
        model = torch.nn.Linear(64, 64, bias=False).cuda()
        compiled = torch.compile(model, mode="reduce-overhead")
        for _ in range(3):
            compiled(torch.empty(8, 64, device="cuda")).sum().backward()
        print(model.weight.grad.shape[0])
    """)
    result = tessalloc("run", path, mib=512)
    assert succeeded(result) == "64\n" and result.stderr.count("CUDA graph trees") == 1


def test_fit_measures_a_job(script):
    found = json.loads(succeeded(tessalloc("fit", "--json", script(LAYERS), 64, mib=1024)))
    assert (found["batch"], found["fits"]) == (64, False)
    assert (found["roles"]["weights"], found["roles"]["optimizer state"]) == (64 * MIB, 128 * MIB)
    assert 16 < found["largest_batch"] < 32


def test_an_epochs_end_releases_a_peak_that_has_not_recurred(script):
    path = script("""
        import tessalloc, torch
        torch.optim.SGD([torch.empty(1, device="cuda")], 0.1).step()  # what follows is no claim
        torch.empty(500 << 20, dtype=torch.uint8, device="cuda")
        for _ in range(5):
            for _ in torch.utils.data.DataLoader(range(2)):
                torch.optim.SGD([torch.empty(1 << 20, device="cuda")], 0.1).step()
        print(tessalloc.stats()["epochs"] >= 4, torch.cuda.memory_reserved() < 50 << 20)
    """)
    assert succeeded(tessalloc("run", path)) == "True True\n"


def test_ddp_gives_the_gradients_of_the_whole_batch(script):
    path = script("""
        import multiprocessing, sys, torch
        import torch.distributed as dist

        def work(rank):
            torch.manual_seed(0)
            model, rows = torch.nn.Linear(64, 8), torch.rand(2, 16, 64)
            expected = torch.autograd.grad(model(rows).square().mean(), model.weight)[0]
            torch.cuda.set_device(rank)
            store = dist.FileStore(sys.argv[1], 2)
            dist.init_process_group("nccl", store=store, rank=rank, world_size=2)
            parallel = torch.nn.parallel.DistributedDataParallel(model.cuda(), [rank])
            for _ in range(3):
                parallel.zero_grad()
                parallel(rows[rank].cuda()).square().mean().backward()
            same = torch.allclose(model.weight.grad.cpu(), expected, atol=1e-6)
            print(f"{torch.cuda.get_allocator_backend()} {same}\\n", end="", flush=True)
            dist.destroy_process_group()

        ranks = [multiprocessing.get_context("fork").Process(target=work, args=[r]) for r in (0, 1)]
        for action in ("start", "join"):
            for rank in ranks:
                getattr(rank, action)()
    """)
    result = tessalloc("run", path, path.with_name("store"), computing=1, devices=2)
    assert succeeded(result).splitlines() == ["tessalloc True"] * 2, result.stderr


def test_devices_without_peer_access_still_copy(script):
    path = script("""
        import torch
        numbers = torch.arange(4096)
        print(torch.equal(numbers.cuda().to(1).cpu(), numbers))
    """)
    assert succeeded(tessalloc("run", path, devices=2, peer_access=0)) == "True\n"


def test_installing_is_lazy_and_repeatable_until_cuda_is_used(script):
    path = script("""
        import pytest, simgpu, tessalloc, torch
        tessalloc.install(page_size="4MiB")
        torch.cuda.memory.change_current_allocator(tessalloc.torch.allocator(page_size="6MiB"))
        assert not simgpu.controls().simgpu_context_started(0)
        alive_at_exit = torch.empty(1, device="cuda")
        torch.empty(1, pin_memory=True)  # which reads PyTorch's settings
        assert torch.cuda.memory_reserved() == 6 << 20
        tessalloc.install()
        with pytest.raises(tessalloc.TessallocError, match="too late to change"):
            tessalloc.install(slack="1%")
    """)
    succeeded(python(path, variables={"PYTORCH_CUDA_ALLOC_CONF": "backend:native"}))


def test_installing_too_late_changes_nothing(script):
    path = script("""
        import pytest, tessalloc, torch
        early = torch.empty(512, dtype=torch.uint8, device="cuda")
        with pytest.raises(tessalloc.TessallocError, match="too late.*tessalloc run"):
            tessalloc.install()
        assert torch.cuda.get_allocator_backend() == "native"
        assert torch.cuda.memory_allocated() == 512 and torch.cuda.memory_snapshot()
    """)
    succeeded(python(path))


def test_an_untested_version_passes_the_self_check_without_a_cache(script):
    version = ".".join([*torch.__version__.split(".")[:2], "99"])
    path = script(f"""
        import tessalloc, torch
        torch.__version__ = "{version}"
        tessalloc.install(jemalloc="off")
        print(torch.cuda.get_allocator_backend())
    """)
    result = python(path)
    assert succeeded(result) == "tessalloc\n"
    assert result.stderr == f"tessalloc: torch {version} is untested, but passed the self-check\n"


def test_the_doctor_names_the_route_and_what_it_lacks():
    found = tessalloc("doctor").stdout
    (route,) = re.findall(
        r"^ok +route: PyTorch's pluggable allocator, which lacks: .*", found, re.M
    )
    assert "MemPool" in route
    assert ("CUDA graphs;" in route) == (torch.__version__ < "2.3")
