"""Other libraries' calls, and machines on which the driver's figures mean something else."""

import sys

import pytest

import probes
import simgpu
from conftest import cli, run
from programs import succeeded

BEGINNING = """
    import ctypes, pytest, simgpu, torch, tessalloc
    tessalloc.install()
    gpu, driver = simgpu.controls(), ctypes.CDLL("libcuda.so.1")

    def block(mib):
        return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
"""


def test_an_ipc_handle_of_mapped_memory_fails_with_the_cause_and_the_cure(script):
    source = """
    address = ctypes.c_void_p((kept := block(64)).data_ptr())
    print(ctypes.CDLL(None).cudaIpcGetMemHandle(ctypes.create_string_buffer(64), address))
    """
    job = script(BEGINNING + source)
    mapped = cli("run", job, env=simgpu.environment())
    assert succeeded(mapped) == "1\n" and "segments:plain" in mapped.stderr
    plain = cli("run", job, env=simgpu.environment() | {"TESSALLOC_CONF": "segments:plain"})
    assert (succeeded(plain), plain.stderr) == ("0\n", "")


@pytest.mark.parametrize("begin", ["driver.cuStreamBeginCapture_v2", "by_lookup()"])
def test_no_fence_breaks_a_capture_after_a_bare_install(script, begin):
    source = f"""
    def by_lookup():
        found = ctypes.c_void_p()
        driver.cuGetProcAddress_v2(b"cuStreamBeginCapture", ctypes.byref(found), 12000, 0, None)
        return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(found.value)

    streams, capturing = [torch.cuda.Stream() for _ in range(3)], ctypes.c_void_p()
    block(300).zero_()
    driver.cuStreamCreate(ctypes.byref(capturing), 1)
    assert {begin}(capturing, 1) == 0
    for stream in streams:
        with torch.cuda.stream(stream):
            block(100)
    assert driver.cuStreamEndCapture(capturing, ctypes.byref(ctypes.c_void_p())) == 0
    """
    succeeded(run(sys.executable, script(BEGINNING + source), env=simgpu.environment(mib=1024)))


def test_memory_that_the_driver_does_not_report_is_asked_for(python_on_gpu):
    source = """
    kept = [block(100) for _ in range(9)]
    with pytest.raises(torch.OutOfMemoryError):
        block(200)
    del kept
    torch.cuda.empty_cache()
    assert gpu.simgpu_used(0) == 0
    """
    succeeded(python_on_gpu(BEGINNING + source, mib=1024, hidden_mib=512))


def test_an_integrated_gpu_offloads_nothing_and_has_only_the_hosts_free_memory(python_on_gpu):
    source = """
    import psutil
    tessalloc.configure(offload="auto")
    with pytest.raises(torch.OutOfMemoryError):
        block(psutil.virtual_memory().total >> 20)
    torch.cuda.set_per_process_memory_fraction(100 / (1 << 20))
    x = torch.ones(4 << 20, device="cuda", requires_grad=True)
    with pytest.raises(torch.OutOfMemoryError):
        for _ in range(20):
            x = x.exp()
    assert tessalloc.stats()["offload_sent_bytes"] == 0
    """
    succeeded(python_on_gpu(BEGINNING + source, mib=1 << 20, integrated=1))


def test_plain_segments_make_no_trial_page(python_on_gpu):
    source = """
    block(1), block(100)
    assert gpu.simgpu_calls(b"cuMemCreate") == 0
    """
    succeeded(python_on_gpu(BEGINNING + source, {"TESSALLOC_CONF": "segments:plain"}))


def test_a_library_gets_the_workspace_that_offloading_can_serve(python_on_gpu):
    source = f"""
    tessalloc.configure(offload="auto")
    x = torch.ones(4 << 20, device="cuda", requires_grad=True)
    for _ in range(13):
        x = x.exp()
    probe = ctypes.CDLL("{probes.build("c10_probe")}")
    assert probe.probe_convolution_gets_workspace(ctypes.c_size_t(100 << 20))
    """
    succeeded(python_on_gpu(BEGINNING + source, mib=256))


def test_offloading_behind_a_posted_receive_ends(python_on_gpu):
    source = """
    import contextlib, signal
    tessalloc.configure(offload="1GiB")
    side = torch.cuda.Stream()
    x = torch.zeros(8 << 20, device="cuda", requires_grad=True)
    gpu.simgpu_set_stuck(0, ctypes.c_void_p(side.cuda_stream), 1)
    with torch.cuda.stream(side):
        inbox = torch.zeros(1, device="cuda")
    signal.alarm(120)
    with contextlib.suppress(torch.OutOfMemoryError):
        for _ in range(10):
            x = x.exp()
    gpu.simgpu_set_stuck(0, ctypes.c_void_p(side.cuda_stream), 0)
    torch.cuda.synchronize()
    x.exp().sum().backward()
    """
    succeeded(python_on_gpu(BEGINNING + source, {"TESSALLOC_CONF": "stall:3s"}, mib=256))
