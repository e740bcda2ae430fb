"""Other libraries and ranks under `tessalloc run`, forks and exits."""

import json
import sys

import pytest

import probes
import simgpu
from conftest import cli, run
from programs import succeeded

GPU_SCRIPTS = simgpu.ROOT / "tests/gpu"
OUT_OF_MEMORY = 2


@pytest.mark.each_torch
@pytest.mark.parametrize(("options", "error"), [([], 0), (["--no-retry"], OUT_OF_MEMORY)])
def test_a_neighbour_allocates_after_the_cache_has_filled_the_device(options, error):
    """NVIDIA/Megatron-LM#3920"""
    probes.build("neighbour")
    result = cli("run", *options, GPU_SCRIPTS / "neighbours.py", env=simgpu.environment(mib=4096))
    assert list(json.loads(succeeded(result)).values()) == [error] * 3


def test_nvidias_static_runtime_calls_the_driver_through_us(script):
    path = script(f"""
        import ctypes
        allocate = ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2
        print(ctypes.CDLL("{probes.build("static_neighbour")}").runtime_holds(allocate))
        class Info(ctypes.Structure):
            _fields_ = [("file", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3)]
        ctypes.CDLL(None).dladdr(allocate, ctypes.byref(info := Info()))
        print(info.file.decode().rpartition("/")[2])
    """)
    output = succeeded(cli("run", path, env=simgpu.environment()))
    assert output.split() == ["1", "libtessalloc_retry.so"]


def test_the_preloaded_library_changes_no_other_lookup(script):
    path = script(f"""
        import ctypes, os, pytest
        neighbour = ctypes.CDLL("{probes.build("neighbour")}", os.RTLD_LOCAL)
        assert neighbour.finds_itself_by_default()
        with pytest.raises(AttributeError, match="undefined symbol: cuMemCreate"):
            ctypes.CDLL("libm.so.6").cuMemCreate
        assert neighbour.by_runtime(ctypes.c_size_t(1 << 40)) == {OUT_OF_MEMORY}
        print(*map(os.path.basename, os.environ["LD_PRELOAD"].split(":")))
    """)
    nested = ("run", "-m", "tessalloc", "run", path)
    preloaded = succeeded(cli(*nested, env=simgpu.environment())).split()
    assert preloaded == ["libtessalloc_retry.so", "libcuda.so.1"]


def test_a_lookup_keeps_its_caller_however_the_library_was_compiled():
    source = f"""
import ctypes, os
print(ctypes.CDLL("{probes.build("neighbour")}", os.RTLD_LOCAL).finds_itself_by_default())
"""
    variables = simgpu.environment()
    variables["LD_PRELOAD"] = f"{probes.build('unoptimised_retry')}:{variables['LD_PRELOAD']}"
    assert succeeded(run(sys.executable, "-c", source, env=variables)) == "1\n"


def test_a_quota_that_is_preloaded_too_still_holds(script):
    path = script("""
        import ctypes, torch
        torch.zeros(1, device="cuda").item()  # makes the context current
        driver, total, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t(), ctypes.c_size_t()
        driver.cuMemGetInfo_v2(ctypes.byref(ctypes.c_size_t()), ctypes.byref(total))
        sizes = (ctypes.c_size_t(gib << 30) for gib in (9, 11))
        print(total.value >> 30, *(driver.cuMemAlloc_v2(ctypes.byref(pointer), n) for n in sizes))
    """)
    variables = simgpu.environment(mib=81920)
    variables["LD_PRELOAD"] = f"{probes.build('quota')}:{variables['LD_PRELOAD']}"
    assert succeeded(cli("run", path, env=variables)) == f"10 0 {OUT_OF_MEMORY}\n"


def test_the_headroom_is_kept_for_what_cannot_be_retried(python_on_gpu):
    source = """
        import torch, tessalloc
        tessalloc.install(headroom="100 MiB")
        tensors = [torch.empty(8 << 20, dtype=torch.uint8, device="cuda") for _ in range(128)]
        assert torch.cuda.mem_get_info()[0] == 0
        del tensors
        print(torch.cuda.mem_get_info()[0] >> 20)
    """
    assert succeeded(python_on_gpu(source, mib=1024)) == "100\n"


@pytest.mark.each_torch
@pytest.mark.parametrize("register_everything", ["0", "1"])
def test_two_ranks_train_with_ddp_and_fsdp(register_everything, tmp_path):
    variables = simgpu.environment(mib=1024, devices=2) | {
        "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK": register_everything,
        "TMPDIR": str(tmp_path),
    }
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
    result = cli("run", *torchrun, "--nproc-per-node=2", GPU_SCRIPTS / "ranks.py", env=variables)
    found = json.loads(succeeded(result).splitlines()[-1])
    assert found == dict.fromkeys(found, True)
    assert {"ddp", "fsdp", "own_device_only"} <= set(found)


def test_devices_without_peer_access_or_an_imex_channel(python_on_gpu):
    source = """
        import torch, tessalloc
        tessalloc.install()
        data = torch.arange(1000)
        assert torch.equal(data.to(0).to(1).cpu(), data)
    """
    succeeded(python_on_gpu(source, devices=2, peer_access=0, forbidden_fabric=1))


@pytest.mark.each_torch
def test_forks_after_use_and_an_untidy_exit(script):
    path = script("""
        import atexit, gc, os, signal, threading, torch

        def tensor(size=1 << 22):
            made = torch.empty(size, device="cuda")
            made.record_stream(side)
            return made

        def allocate_until_stopped():
            while not stop.is_set():
                tensor(int.from_bytes(os.urandom(3), "big") + 1)

        side = torch.cuda.Stream()
        torch.cuda.memory._record_memory_history(stacks="python", max_entries=100)
        graph, pool = torch.cuda.CUDAGraph(), torch.cuda.MemPool()
        with torch.cuda.graph(graph):
            tensors = [tensor().clone()]
        with torch.cuda.use_mem_pool(pool):
            tensors.append(tensor())
        tensors += [tensor(), tensor()]
        atexit.register(tensor)

        stop = threading.Event()
        threading.Thread(target=allocate_until_stopped).start()
        statuses = set()
        for _ in range(30):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                del tensors, pool
                torch.cuda.empty_cache()
                os._exit(torch._C._cuda_isHistoryEnabled())  # its stacks need a lock of PyTorch's
            statuses.add(os.waitpid(child, 0)[1])
        stop.set()
        assert statuses == {0} and torch._C._cuda_isHistoryEnabled(), statuses
        kept = tensor()
        kept.cycle = kept
        print("done")
    """)
    succeeded(cli("build"))  # or the run may say that it compiles
    result = cli("run", path, env=simgpu.environment())
    assert succeeded(result) == "done\n"
    assert "tessalloc" not in result.stderr
