"""`tessalloc fit`, on jobs whose needs can be worked out by hand."""

import json

import pytest

import simgpu
from conftest import cli
from programs import succeeded

MIB = 1 << 20
# A sample is 256 rows of 4 KiB, so each of its tensors takes 1 MiB. The weights take 64 MiB.
JOB = """
    import sys, torch
    from torch import nn
    layers = [m for _ in range(16) for m in (nn.Linear(1024, 1024, bias=False), nn.GELU())]
    model = nn.Sequential(*layers).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    print("training")
    try:
        for batch in torch.utils.data.DataLoader(range(int(sys.argv[2])), int(sys.argv[1])):
            model(torch.empty(len(batch), 256, 1024, device="cuda")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    except KeyboardInterrupt:
        pass
    open("checkpoint", "w").close()
"""


def on_card(*arguments, **options):
    return cli(*arguments, env=simgpu.environment(mib=1024), **options)


def test_a_job_beyond_the_card_is_measured_stopped_and_given_a_batch_that_fits(script, tmp_path):
    job = script(JOB)
    found = json.loads(succeeded(on_card("fit", "--json", job, 64, 10**6, cwd=tmp_path)))
    assert not (tmp_path / "checkpoint").exists()
    assert (found["batch"], found["batches"], found["steps"], found["fits"]) == (64, 5, 5, False)
    roles = {role: size / MIB for role, size in found["roles"].items()}
    assert (roles["weights"], roles["optimizer state"]) == (64, 128)
    assert 31 * 64 <= roles["saved activations"] < 32 * 64 + 1
    assert sum(found["roles"].values()) == found["peak_bytes"]
    assert found["batch_bytes"] == pytest.approx(found["peak_bytes"] - 192 * MIB, rel=0.01)
    assert (found["smallest_card_gib"], found["warnings"]) == (4, [])

    batch, offloaded = found["largest_batch"], found["largest_batch_with_offload"]
    succeeded(on_card("run", job, batch, 3 * batch, cwd=tmp_path))
    refused = on_card("run", job, batch + 2, 3 * batch + 6, cwd=tmp_path).stderr
    assert "a lower bound" in refused and "`tessalloc fit" in refused
    assert offloaded > 2 * batch
    variables = simgpu.environment(mib=1024) | {"TESSALLOC_CONF": "offload:auto"}
    succeeded(cli("run", job, offloaded, 3 * offloaded, env=variables, cwd=tmp_path))


def test_a_job_without_an_optimizer_is_stopped_too_and_its_leak_is_named(script):
    job = script("""
        import torch
        model, kept = torch.nn.Linear(1024, 1024).cuda().requires_grad_(False), []
        while True:
            kept.append(model(torch.empty(16, 64, 1024, device="cuda")))
    """)
    said = succeeded(on_card("fit", "--steps=2", job))
    for text in (
        "16 (the first dimension of the model's input)",
        "It saw 16 batches, in 0 steps. A rarer batch",
        "No optimizer step was seen",
        "still rising, by 4.00 MiB a batch",
    ):
        assert text in said


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((), "fit takes SCRIPT"),
        (("missing.py",), "no such script"),
        (("--steps", "0", "true"), "at least 1"),
        (("--capacity", "24", "true"), "needs a unit"),
        (("true",), "kept no PyTorch tensor"),
        (("false",), "failed with status 1"),
    ],
)
def test_what_cannot_be_measured_is_named(arguments, cause):
    result = cli("fit", *arguments)
    assert (result.returncode, result.stdout) == (2, "") and cause in result.stderr


def test_of_several_ranks_the_one_that_needs_most_is_described(script, tmp_path):
    job = script("""
        import os, torch
        rank = int(os.environ["RANK"])
        torch.cuda.set_device(rank)
        torch.distributed.init_process_group("nccl")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256).cuda())
        optimizer = torch.optim.SGD(model.parameters())
        while True:
            model(torch.empty(16, 1024 << rank, 256, device="cuda")).sum().backward()
            optimizer.step()
    """)
    ranks = ("torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    variables = simgpu.environment(mib=1024, devices=2)
    found = json.loads(succeeded(cli("fit", "--json", *ranks, job, env=variables, cwd=tmp_path)))
    assert (found["batch"], found["steps"], found["fits"]) == (16, 5, True)
    assert 64 * MIB <= found["batch_bytes"] <= 3 * 32 * MIB + MIB
