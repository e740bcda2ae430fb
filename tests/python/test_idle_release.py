"""A server with neither steps nor epochs, under the real clock."""

from programs import succeeded


def test_an_idle_process_gives_its_peak_back_and_then_forks_and_exits(python_on_gpu):
    source = """
        import os, sys, time, torch, tessalloc
        from pathlib import Path

        def has_clock():
            names = Path("/proc/self/task").glob("*/comm")
            return "tessalloc-clock\\n" in [name.read_text() for name in names]

        def held():
            pinned = torch.cuda.host_memory_stats()["allocated_bytes.current"]
            return torch.cuda.memory_reserved() + pinned >> 20

        tessalloc.install(release_after="0.2s")
        torch.ones(4).sum()
        assert not has_clock()
        weights = torch.empty(100 << 20, dtype=torch.uint8, device="cuda")
        tessalloc.step_end()  # what the job has until then is its claim
        torch.empty(64 << 20, dtype=torch.uint8, pin_memory=True)
        torch.empty(800 << 20, dtype=torch.uint8, device="cuda")
        assert has_clock()
        deadline = time.monotonic() + 60
        while held() > 130:
            assert time.monotonic() < deadline, held()
            time.sleep(0.01)
        assert tessalloc.stats()["released_bytes"] > 750 << 20
        if os.fork() == 0:
            sys.exit()  # through the exit handlers, without the thread
        assert os.wait()[1] == 0
    """
    succeeded(python_on_gpu(source, mib=2048))
