"""CUDA tensors in two processes: OpenRLHF/OpenRLHF#957 and vllm-project/vllm#42609."""

import json
import os
import re
import sys

import pytest

import simgpu
from conftest import cli, run
from programs import succeeded

pytestmark = pytest.mark.each_torch
SHARING = simgpu.ROOT / "tests/gpu/sharing.py"
ALL_WELL = dict.fromkeys(("arrived", "changed", "outlived_our_reference", "came_back"), True)

# A seccomp filter that makes pidfd_open and pidfd_getfd fail with EPERM, as containers do.
WITHOUT_PIDFD = """
    import ctypes, os, struct, sys
    load_number, jump_if_equal, give = 0x20, 0x15, 0x06
    steps = [(load_number, 0, 0, 0), (jump_if_equal, 2, 0, 434), (jump_if_equal, 1, 0, 438),
             (give, 0, 0, 0x7FFF0000), (give, 0, 0, 0x00050001)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc, word = ctypes.CDLL(None), ctypes.c_ulong
    assert libc.prctl(38, word(1), word(0), word(0), word(0)) == 0
    assert libc.prctl(22, word(2), struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
    assert libc.syscall(434, os.getpid(), 0) == -1
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""


def test_lifetimes_on_both_sides_without_pidfd(script):
    command = (sys.executable, script(WITHOUT_PIDFD), "-m", "tessalloc", "run", SHARING)
    result = run(*command, env=simgpu.environment(copy_mib=64))
    assert json.loads(succeeded(result)) == ALL_WELL


def test_plain_segments_are_shared_too():
    variables = simgpu.environment(copy_mib=64, sharing=0) | {"TESSALLOC_CONF": "segments:plain"}
    assert json.loads(succeeded(cli("run", SHARING, env=variables))) == ALL_WELL


def test_a_child_that_did_not_install_and_a_producer_that_has_gone(python_on_gpu):
    source = """
        import pickle, pytest, torch, tessalloc
        import torch.multiprocessing as mp
        from multiprocessing.reduction import ForkingPickler

        def on_stock(pipe):
            plain = pipe.recv()
            assert (plain.tolist(), torch.cuda.get_allocator_backend()) == ([1, 2], "native")
            assert (pipe.recv().tolist(), torch.cuda.get_allocator_backend()) == ([3, 4], "native")
            pipe.send(torch.tensor([5, 6]).cuda())
            pipe.recv()

        def fresh(pipe):
            tessalloc.install()
            assert pipe.recv().tolist() == [3, 4]
            assert torch.cuda.get_allocator_backend() == "tessalloc"
            pipe.send(torch.tensor([7, 8]).cuda())
            pipe.send(bytes(ForkingPickler.dumps(torch.empty(1 << 24, device="cuda"))))
            pipe.recv()

        def talk_to(target, sent, expected):
            pipe, other_end = mp.Pipe()
            child = mp.get_context("spawn").Process(target=target, args=(other_end,))
            child.start()
            other_end.close()
            for tensor in sent:
                pipe.send(tensor)
            received = pipe.recv()
            rest = pipe.recv() if target is fresh else None
            pipe.send(None)
            child.join()
            assert (received.tolist(), child.exitcode) == (expected, 0)
            return rest

        if __name__ == "__main__":
            tessalloc.install()
            with torch.cuda.use_mem_pool(torch.cuda.MemPool()):
                plain = torch.tensor([1, 2]).cuda()
            mapped = torch.tensor([3, 4]).cuda()
            talk_to(on_stock, [plain, mapped], [5, 6])
            too_late = talk_to(fresh, [mapped], [7, 8])
            with pytest.raises(RuntimeError, match="cannot reach the process.*still be running"):
                pickle.loads(too_late)
    """
    succeeded(python_on_gpu(source))


def test_a_receiver_without_tessalloc_shares_the_memory_and_lets_go_of_it(script):
    receiver = script(
        """
        import pickle, sys, torch
        sys.modules["tessalloc"] = None  # as if it were not installed
        *sent, for_sglang = pickle.load(sys.stdin.buffer)
        for tensor in map(pickle.loads, sent):
            tensor[-2:].copy_(tensor[-2:].cpu() + 1)
        del tensor
        try:
            pickle.loads(for_sglang)
        except AttributeError as error:
            print(error)
        """,
        "receiver.py",
    )
    sender = script(f"""
        import io, os, pickle, subprocess, sys, torch
        from multiprocessing.reduction import ForkingPickler

        class OnlyTorch(pickle.Unpickler):
            def find_class(self, module, name):
                assert module.startswith("torch.") or name in ("bytes", "encode"), (module, name)
                return super().find_class(module, name)

        small, large = torch.tensor([1, 2]).cuda(), torch.empty(100 << 20, device="cuda")
        large[-2:].copy_(torch.tensor([7.0, 8.0]))
        sent = [ForkingPickler.dumps(*each) for each in ((small, 2), (small, 5), (large,))]
        sys.modules["sglang"] = sys
        handle = small.untyped_storage()._share_cuda_()[1]
        assert OnlyTorch(io.BytesIO(pickle.dumps(handle))).load() == handle
        sent.append(ForkingPickler.dumps(small))
        del os.environ["PYTHONPATH"]
        message = pickle.dumps(list(map(bytes, sent)))
        subprocess.run([sys.executable, "{receiver}"], input=message, check=True)
        assert (small.tolist(), large[-2:].tolist()) == ([3, 4], [8, 9])
        del large
        torch.cuda.ipc_collect()
        assert torch.cuda.memory_allocated() < 1 << 20
    """)
    said = succeeded(cli("run", sender, env=simgpu.environment(copy_mib=64)))
    assert re.search("needs Tessalloc here too.*tessalloc run.*segments:plain", said)


def test_a_device_that_cannot_export_names_the_cure(python_on_gpu):
    source = """
        import pytest, torch, tessalloc
        tessalloc.install()
        with pytest.raises(RuntimeError, match="MemPool.*segments:plain"):
            torch.empty(1, device="cuda").untyped_storage()._share_cuda_()
    """
    succeeded(python_on_gpu(source, sharing=0))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_gets_no_page_even_with_the_ticket(python_on_gpu):
    source = """
        import os, socket, torch, tessalloc
        tessalloc.install()
        tensor = torch.empty(1, device="cuda")
        ticket = tensor.untyped_storage()._share_cuda_()[1]

        def pages_given_to(user):
            if (child := os.fork()) == 0:
                os.setuid(user)
                with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
                    connection.connect("\\0tessalloc-" + ticket[8:24].hex())
                    try:
                        connection.send(ticket[24:40] + bytes(8))
                        os._exit(len(socket.recv_fds(connection, 1000, 16)[1]))
                    except ConnectionError:
                        os._exit(0)
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

        print(pages_given_to(65534), pages_given_to(0))
    """
    assert succeeded(python_on_gpu(source)) == "0 1\n"
