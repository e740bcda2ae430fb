"""The cases of tests/offload_cases that every torch can run, with computed values."""

import json

import pytest
import torch
from starts import python

from offload_cases import activations, pluggable, state, switches
from programs import succeeded
from simgpu_cases import cases_of

pytestmark = pytest.mark.xdist_group("offloading")
MODULES = {"switches": switches, "pluggable": pluggable, "activations": activations, "state": state}
# They need a graph, torch.compile, lazy clones, sharing or SavedTensor.data.
LEFT_OUT = ("cuda_graph", "may_be_kept", "compiled", "can_reach", "way_around", "to_be_shared")
if torch.__version__ < "2.4":  # the simulated GPU needs the CPU's fused Adam
    LEFT_OUT += ("makes_way", "no_room")
if not hasattr(torch.utils, "swap_tensors"):
    LEFT_OUT += ("swapped",)
if torch.__version__ < "2.1":  # Python keeps the inputs of a checkpoint that is not reentrant
    LEFT_OUT += ("checkpointing",)
CASES = [
    (module, name)
    for module, namespace in MODULES.items()
    for name in cases_of(vars(namespace))
    if not any(part in name for part in LEFT_OUT)
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, request):
    """Runs those cases that pytest has selected."""
    folder, chosen = tmp_path_factory.mktemp("offloading"), {}
    for item in request.session.items:
        if item.originalname == "test_offloading":
            chosen.setdefault(item.callspec.params["module"], []).append(
                item.callspec.params["name"]
            )
    words = [f"{module}.{','.join(names)}" for module, names in chosen.items()]
    variables = {"CUBLAS_WORKSPACE_CONFIG": ":16:8"}
    succeeded(
        python("-m", "offload_cases", folder, *words, variables=variables, computing=1, lag=3)
    )
    return folder


@pytest.mark.parametrize(("module", "name"), CASES)
def test_offloading(module, name, folder):
    failure = json.loads((folder / module / "0.json").read_text())[name]
    assert not failure, failure
