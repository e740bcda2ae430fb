"""The computing mode of the simulated GPU. The real jobs prove nothing unless these hold."""

import functools
import json
import sys

import pytest

import simgpu
from conftest import run
from programs import succeeded
from simgpu_cases import cases_of, races, ranks, values

pytestmark = pytest.mark.xdist_group("computing")
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
CASES = [(module, name) for module in (values, races, ranks) for name in cases_of(vars(module))]
RACE = """
    import sys, torch
    side, x = torch.cuda.Stream(), torch.arange(4, device="cuda")
    if sys.argv[1] == "--wait":
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        print(torch.cuda.get_allocator_backend(), x.sum().item())
"""


@pytest.fixture(scope="module")
def failures_in(tmp_path_factory):
    @functools.cache
    def run_module(module):
        folder = tmp_path_factory.mktemp("cases")
        launcher = (*TORCHRUN, "--nproc-per-node=2") if module is ranks else ()
        variables = simgpu.environment(computing=1, devices=2) | {"TMPDIR": str(folder)}
        return folder, run(sys.executable, *launcher, "-m", module.__name__, folder, env=variables)

    def read(module):
        folder, result = run_module(module)
        assert result.returncode == 0, result.stderr
        return [json.loads(path.read_text()) for path in folder.glob("*.json")]

    return read


@pytest.mark.parametrize(("module", "name"), CASES, ids=[name[6:] for _, name in CASES])
def test_the_instrument(module, name, failures_in):
    by_rank = [failures[name] for failures in failures_in(module)]
    assert len(by_rank) == (2 if module is ranks else 1)
    assert not any(by_rank), "\n".join(by_rank)


def simulate(*arguments):
    return run(sys.executable, "-m", "simgpu", *arguments, cwd=simgpu.ROOT / "tests")


def test_an_unedited_script_computes_under_tessalloc_run(script):
    result = simulate("--lag", 7, "-m", "tessalloc", "run", script(RACE), "--wait")
    assert succeeded(result) == "tessalloc 6\n"


def test_a_violation_fails_the_command(script):
    result = simulate(script(RACE), "--race")
    assert (result.returncode, result.stdout) == (1, "native 6\n")
    assert "aten::sum reads on stream" in result.stderr.splitlines()[-1]
