"""Whole jobs: real trainers, spill beside other threads, and recording."""

import json
import signal

import pytest

import simgpu
from conftest import cli
from programs import succeeded

# Four epochs of 8 batches, accumulated in twos. One batch of epoch 2 doubles the peak.
JOB = """
    import json, torch, tessalloc
    MIB = 1 << 20
    seen, reserved = {"train": set(), "eval": set()}, []

    class Model(torch.nn.Module):
        batches = 0

        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(4))

        def forward(self, x, labels=None):
            self.batches += self.training
            surge = (2000 if self.batches == 12 else 1000) * MIB
            torch.empty(surge, dtype=torch.uint8, device="cuda")
            try:
                torch.empty(1 << 40, device="cuda")
            except torch.OutOfMemoryError as error:
                where = str(error).splitlines()[1].split(".")[0].split()
                seen["train" if self.training else "eval"].add(f"{where[3]}{where[6]}")
            if self.training and self.batches % 8 == 1:
                reserved.append(torch.cuda.memory_reserved() // MIB)
            return {"loss": (self.weight * x).sum()}

    data = [{"x": torch.zeros(4), "labels": torch.zeros(1)}] * 8

    def finish():
        print(json.dumps([*map(sorted, seen.values()), reserved, tessalloc.stats()]))
"""
LIGHTNING = """
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(**batch)

        def validation_step(self, batch):
            self.model(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = lightning.Trainer(
        accelerator="cuda", devices=1, max_epochs=4, accumulate_grad_batches=2, logger=False,
        enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
    )
    trainer.fit(Module(), *(torch.utils.data.DataLoader(part) for part in (data, data[:3])))
    finish()
"""
HUGGING_FACE = """
    import transformers

    arguments = transformers.TrainingArguments(
        "out", num_train_epochs=4, per_device_train_batch_size=1, per_device_eval_batch_size=1,
        gradient_accumulation_steps=2, eval_strategy="epoch", save_strategy="no", report_to=[],
        disable_tqdm=True, prediction_loss_only=True,
    )
    transformers.Trainer(Model(), arguments, train_dataset=data, eval_dataset=data[:3]).train()
    finish()
"""


@pytest.mark.parametrize("trainer", [LIGHTNING, HUGGING_FACE], ids=["lightning", "hugging_face"])
def test_a_real_trainer_needs_no_edit(script, trainer):
    path = script(JOB + trainer)
    result = cli("run", path, env=simgpu.environment(mib=4096), cwd=path.parent)
    train, evaluation, reserved, stats = json.loads(succeeded(result).splitlines()[-1])
    assert train == [f"{epoch},(train)" for epoch in (1, 2, 3, 4)]
    assert evaluation == [f"{epoch},(eval)" for epoch in (1, 2, 3, 4)]
    assert (stats["steps"], stats["epochs"]) == (16, 3)
    assert reserved[2] >= 2000
    assert reserved[3] <= 1050
    assert "tessalloc" not in result.stderr


@pytest.mark.each_torch
def test_spilled_tensors_stay_beside_a_writer_until_the_script_returns_them(python_on_gpu):
    source = """
        import threading, simgpu, tessalloc, torch
        tessalloc.install(spill="1 GiB", page_size="2MiB", headroom=0)
        MIB, gpu = 1 << 20, simgpu.controls()
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.empty(1))], 0.1)

        filler = torch.empty(128 * MIB, dtype=torch.uint8, device="cuda")
        counts = torch.zeros(4 * MIB, dtype=torch.int32).cuda()
        del filler

        def write():
            for index in range(0, len(counts), 1024):
                counts[index : index + 1].copy_(torch.tensor([index + 1], dtype=torch.int32))
            written.set()

        written, steps = threading.Event(), 0
        writer = threading.Thread(target=write)
        writer.start()
        while not written.is_set() or steps < 3:
            optimizer.step()
            assert tessalloc.stats()["spilled_bytes"] == 16 * MIB
            steps += 1
        writer.join()
        tessalloc.return_spilled()
        assert gpu.simgpu_host_used() == 0
        assert torch.equal(counts.cpu()[::1024], torch.arange(1, len(counts), 1024).int())
    """
    result = python_on_gpu(source, mib=128, copy_mib=64)
    succeeded(result)
    assert [result.stderr.count(text) for text in ("device is full", "stay spilled")] == [1, 1]


def test_only_the_script_may_wait_for_the_gpu_to_return_a_spilled_tensor(python_on_gpu):
    source = """
        import simgpu, tessalloc, torch
        tessalloc.install(spill="1 GiB", page_size="2MiB", headroom=0)
        filler = torch.empty(128 << 20, dtype=torch.uint8, device="cuda")
        words = torch.zeros(1 << 20, dtype=torch.int32).cuda()
        del filler
        simgpu.controls().simgpu_hold_work(1)
        words.copy_(torch.arange(1 << 20, dtype=torch.int32).pin_memory(), non_blocking=True)
        tessalloc.step_end()
        print(simgpu.controls().simgpu_host_used() >> 20)
        tessalloc.return_spilled()
        print(simgpu.controls().simgpu_host_used())
        assert torch.equal(words.cpu(), torch.arange(1 << 20, dtype=torch.int32))
    """
    result = python_on_gpu(source, mib=128, copy_mib=64)
    assert succeeded(result).split() == ["4", "0"]
    assert "stay spilled" not in result.stderr


def test_a_driver_without_host_pages_says_so_at_once(python_on_gpu):
    source = """
        import pytest, tessalloc, torch
        tessalloc.install(spill="1GiB")
        with pytest.raises(torch.OutOfMemoryError, match="could not spill.*CUDA 12.2"):
            torch.empty(200 << 20, dtype=torch.uint8, device="cuda")
    """
    result = python_on_gpu(source, mib=128, host_pages=0)
    succeeded(result)
    assert "spill is set but will not work" in result.stderr


def test_a_huge_batch_spills_and_its_outputs_come_back():
    path, variables = simgpu.ROOT / "tests/gpu/spill.py", simgpu.environment()
    live = json.loads(succeeded(cli("run", path, env=variables)))["live"]
    limit = int(0.8 * live)
    found = json.loads(
        succeeded(cli("run", path, limit, env=variables | {"TESSALLOC_CONF": "spill:4GiB"}))
    )
    assert live - limit <= found["spilled_peak_bytes"] <= live - limit + 0.03 * live
    assert (found["spilled_bytes"], found["ooms"]) == (0, 0)
    assert found["returned_bytes"] > 0


@pytest.mark.each_torch
def test_each_rank_and_child_leaves_a_trace_even_when_killed(script, tmp_path):
    path = script("""
        import os, signal, subprocess, sys, torch
        if "RANK" not in os.environ:
            for rank in "011":
                subprocess.run([sys.executable, __file__], env=os.environ | {"RANK": rank})
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.empty(1))], 0.1)
        side = torch.cuda.Stream()
        for step in range(5):
            for _ in range(10000):
                torch.empty(1000 + step, dtype=torch.uint8, device="cuda")
            torch.empty(1, device="cuda").record_stream(side)
            optimizer.step()
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    folder = tmp_path / "some traces"
    folder.mkdir()
    (folder / "job.trace").write_bytes(b"\x89TESSTRC, from an earlier run")
    result = cli("run", "--record", folder / "job.trace", path, env=simgpu.environment())
    assert result.returncode == -signal.SIGKILL, result.stderr
    (folder / "job.trace.host").unlink()  # the watchdog's, one for the whole job
    names = sorted(trace.name for trace in folder.iterdir())
    assert names == ["job.rank0.trace", "job.rank1.2.trace", "job.rank1.trace", "job.trace"]
    for trace in folder.iterdir():
        found = json.loads(succeeded(cli("replay", trace, "--json")))
        assert (found["events"], found["steps"], found["peak_live_bytes"]) == (100020, 5, 1004)


def test_a_trace_that_cannot_be_written_is_refused_first(tmp_path):
    result = cli("run", f"--record={tmp_path}/missing/job.trace", "echo")
    assert (result.returncode, result.stdout) == (2, "")
    assert "--record" in result.stderr
