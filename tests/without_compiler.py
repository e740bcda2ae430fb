"""Uses the wheel in this environment as a runtime image would. scripts/test-wheel starts it."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import simgpu
from programs import succeeded

BIN = Path(sys.executable).parent
TORCH = metadata.version("torch")
HAS_SHIMS = tuple(map(int, TORCH.split(".")[:2])) >= (2, 10)
COMPLAINT = re.compile(r"tessalloc: (warning: (?!GPU 0: )|compiling|there is no shim)")
ASK = """
import json, torch, tessalloc
from tessalloc.host import malloc
tessalloc.install()
before = tessalloc.host_stats()["jemalloc_bytes"]
on_host, on_gpu = torch.empty(1 << 24), torch.empty(1 << 20, device="cuda")
print(json.dumps({
    "malloc": malloc.provider(),
    "in_jemalloc": tessalloc.host_stats()["jemalloc_bytes"] - before,
    "on_gpu": torch.cuda.memory_allocated(),
    "mapped": open("/proc/self/maps").read(),
}))
"""


def run(*command, settings="", **device):
    """With nothing on the PATH but the environment, and a home that not even root can make."""
    variables = simgpu.environment(**device) | {"PATH": str(BIN), "HOME": "/dev/null/home"}
    variables |= {"PYTHONPATH": "", "TESSALLOC_CONF": f"summary:on,{settings}"}
    result = subprocess.run(
        command, env=variables, cwd=FOLDER, capture_output=True, text=True, timeout=300
    )
    succeeded(result)
    assert not COMPLAINT.search(result.stderr), result.stderr
    return result


def train(*options, **device):
    result = run("tessalloc", "run", *options, "train.py", "--epochs", "1", **device)
    assert "epoch 1 done" in result.stdout
    return result.stderr


def ask(*launcher, settings=""):
    answers = json.loads(run(*launcher, "python", "-c", ASK, settings=settings).stdout)
    ours = set(re.findall(r"/\S*(?:tessalloc|shims)\S*\.so", answers.pop("mapped")))
    ours -= {path for path in ours if "simgpu" in path}
    assert ours and all(path.startswith(sys.prefix) for path in ours), ours
    assert any("/shims/torch-" in path for path in ours) == HAS_SHIMS, ours
    assert answers["on_gpu"] == 4 << 20 and answers["in_jemalloc"] > 60 << 20, answers
    return answers["malloc"]


def it_trains_records_and_is_watched():
    said = train("--record", "job.trace")
    assert "GPU 0 peaked" in said and "In 40 steps" in said, said
    assert "The job's host memory peaked" in said, said
    assert (FOLDER / "job.trace.host").stat().st_size
    assert json.loads(run("tessalloc", "replay", "job.trace", "--json").stdout)["fits"]


def it_trains_a_job_that_is_larger_than_the_card():
    said = train("--offload", mib=2048)
    assert ("offloaded up to" if HAS_SHIMS else "to the host") in said, said


def jemalloc_is_preloaded():
    assert ask("tessalloc", "run", settings="jemalloc:all") == "libtessalloc_jemalloc.so"


def jemalloc_serves_tensors_after_install():
    assert ask() == "libc.so.6"


def doctor_finds_no_problem():
    route = "the shim" if HAS_SHIMS else "PyTorch's pluggable allocator"
    assert re.search(rf"ok +route: {route}", run("tessalloc", "doctor").stdout)


with tempfile.TemporaryDirectory() as scratch:
    FOLDER = Path(scratch)
    shutil.copy(simgpu.ROOT / "examples/train.py", FOLDER)
    for check in (
        it_trains_records_and_is_watched,
        it_trains_a_job_that_is_larger_than_the_card,
        jemalloc_is_preloaded,
        *([jemalloc_serves_tensors_after_install] if HAS_SHIMS else []),
        doctor_finds_no_problem,
    ):
        check()
        print(f"torch {TORCH}: {check.__name__.replace('_', ' ')}", flush=True)
