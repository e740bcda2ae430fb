"""The rule for streams in whole processes. tests/core/stream_rule_test.cpp has its corners."""

import json
import sys

import pytest

import probes
import simgpu
from conftest import cli, run
from programs import succeeded


def test_the_cases_of_the_gpu_check_hold():
    path = simgpu.ROOT / "tests/gpu/streams.py"
    found = json.loads(succeeded(cli("run", path, env=simgpu.environment(computing=1))))
    assert found == dict.fromkeys(found, True)
    assert len(found) == 9


@pytest.mark.each_torch
def test_epochs_end_and_batches_are_pinned_beside_a_posted_receive(python_on_gpu):
    source = """
        import ctypes, signal, simgpu, tessalloc, torch
        tessalloc.install(headroom="3GiB")
        MIB, gpu = 1 << 20, simgpu.controls()

        def epoch(*sizes):
            for mib in sizes:
                torch.empty(mib * MIB // 16, dtype=torch.uint8, pin_memory=True)
                torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")[:1].zero_()
                tessalloc.step_end()
            tessalloc.epoch_end()

        side, inbox = torch.cuda.Stream(), torch.empty(4, device="cuda")
        handle = ctypes.c_void_p(side.cuda_stream)
        gpu.simgpu_set_stuck(0, handle, 1)
        with torch.cuda.stream(side):
            inbox.zero_()
        signal.alarm(60)
        epoch(8, 500, 1000, 2000)
        gpu.simgpu_block_mappings(1)
        for _ in range(5):
            epoch(8, 8)
        held = torch.cuda.memory_reserved() // MIB
        gpu.simgpu_set_stuck(0, handle, 0)
        torch.cuda.synchronize()
        epoch(8)
        pinned = torch.cuda.host_memory_stats()["allocated_bytes.current"]
        print(held >= 2000, torch.cuda.memory_reserved() < 50 * MIB, pinned < 8 * MIB)
    """
    assert succeeded(python_on_gpu(source, mib=4096)) == "True True True\n"


@pytest.mark.parametrize("launcher", [None, ["run"], ["run", "--no-retry"]], ids=str)
@pytest.mark.parametrize("is_loaded_first", [True, False])
def test_another_librarys_capture_survives(script, launcher, is_loaded_first):
    path = script(f"""
        import ctypes, simgpu, tessalloc, torch
        tessalloc.install()

        def load():
            library = ctypes.CDLL("{probes.build("neighbour")}")
            library.begin_capture.restype = ctypes.c_void_p
            return library

        def fences_while_trading():
            before = simgpu.controls().simgpu_calls(b"cuCtxRecordEvent")
            for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
                with torch.cuda.stream(stream):
                    torch.empty(1 << 24, device="cuda")
            return simgpu.controls().simgpu_calls(b"cuCtxRecordEvent") - before

        early = {is_loaded_first} and load()
        assert fences_while_trading() > 0
        library = early or load()
        stream = ctypes.c_void_p(library.begin_capture())
        assert fences_while_trading() == 0
        assert library.end_capture(stream) == 0
        assert fences_while_trading() > 0
    """)
    options = ("-m", "tessalloc", *launcher) if launcher else ()
    succeeded(run(sys.executable, *options, path, env=simgpu.environment()))
