"""The newest CPU wheel of Paddle: the host side, and what it tells of Paddle 3's GPU builds."""

import os
import re
import sys
from pathlib import Path

import pytest

import tessalloc
from conftest import launch, run
from programs import succeeded
from simgpu import ROOT

BUILD = tessalloc.paddle.find()
INCLUDE = BUILD.library.parents[1] / "include"
TOOLKIT = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")

TRAIN = """
    import numpy as np, paddle

    class Rows(paddle.io.Dataset):
        def __len__(self):
            return 16

        def __getitem__(self, index):
            return np.random.default_rng(index).random(32, "float32")

    paddle.seed(1)
    nn = paddle.nn
    model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 32))
    optimizer = paddle.optimizer.Adam(0.01, parameters=model.parameters())
    loader = paddle.io.DataLoader(Rows(), batch_size=4, num_workers=2, persistent_workers=True)
    for _ in range(3):
        for x in loader:
            loss = paddle.nn.functional.mse_loss(model(x), x)
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            print(float(loss))
"""


def test_training_gives_the_same_losses(script):
    path = script(TRAIN)
    ours = launch(path)
    losses = list(map(float, succeeded(ours).split()))
    assert len(losses) == 12 and losses[-1] < losses[0]
    assert ours.stdout == succeeded(run(sys.executable, path))
    assert "tessalloc:" not in ours.stderr


def test_tensors_come_from_jemalloc_and_epochs_purge_it(script):
    path = script("""
        import sys
        import numpy as np, paddle, pytest, tessalloc

        def mib(name):
            return tessalloc.host_stats()[name] >> 20

        class Rows(paddle.io.Dataset):
            def __len__(self):
                return 2

            def __getitem__(self, index):
                slack = mib("slack_bytes")
                tensors = [paddle.ones([1 << 18]) for _ in range(200)]
                return np.array(slack)

        before = mib("jemalloc_bytes")
        tensors = [paddle.ones([1 << 18]) for _ in range(200)]
        print(mib("jemalloc_bytes") - before)
        optimizer = paddle.optimizer.SGD(parameters=paddle.nn.Linear(2, 2).parameters())
        loader = paddle.io.DataLoader(Rows(), num_workers=1, persistent_workers=True)
        for _ in loader:
            optimizer.step()
        del tensors
        print(mib("slack_bytes"))
        second_epoch = iter(loader)
        print(mib("slack_bytes"), *(slack.item() for slack in second_epoch))

        assert "torch" not in sys.modules
        with pytest.raises(tessalloc.TessallocError, match="has no CUDA"):
            tessalloc.stats()
    """)
    no_decay = {"MALLOC_CONF": "dirty_decay_ms:-1"}  # so that only a purge gives pages back
    taken, freed, purged, worker_purged, worker_freed = map(
        int, succeeded(launch(path, env=no_decay)).split()
    )
    assert taken >= 200
    assert freed - purged >= 150
    assert worker_freed - worker_purged >= 150


def test_a_build_that_lacks_a_function_is_named_and_runs_as_before(script):
    pretence = """
    import dataclasses, tessalloc
    build = dataclasses.replace(tessalloc.paddle.find(), has_cuda=True)
    tessalloc.paddle.find = lambda: build
    tessalloc.paddle.install()
    import paddle, pytest
    with pytest.raises(ValueError, match="InvalidArgument"):  # by way of a replaced function
        paddle.ones([2]) + paddle.ones([3])
    """
    result = run(sys.executable, script(pretence + TRAIN))
    assert len(succeeded(result).split()) == 12
    assert re.search("does not export .*StreamSafeCUDA.*keeps its own allocator", result.stderr)


def test_env_and_doctor_say_that_it_has_no_cuda():
    command = (sys.executable, "-m", "tessalloc")
    result = run(*command, "env", "--paddle")
    assert "export LD_PRELOAD=" in succeeded(result)
    assert f"Paddle {BUILD.version} has no CUDA" in result.stderr
    assert f"Paddle {BUILD.version} has no CUDA" in run(*command, "doctor").stdout


def test_installing_after_the_import_is_refused(script):
    result = run(sys.executable, script("import paddle, tessalloc; tessalloc.paddle.install()"))
    assert "TessallocError: it is too late" in result.stderr


def symbols(*nm_arguments):
    return {
        line.split()[-1] for line in succeeded(run("nm", *nm_arguments)).splitlines() if " " in line
    }


def adapters_symbols():
    """Those for Paddle 3, as the preprocessor joins them."""
    header = ROOT / "paddle_ext/symbols.h"
    macros = dict(re.findall(r"#define (\w+) (.*)", header.read_text().replace("\\\n", "")))

    def expand(name):
        parts = re.findall(r'"([^"]*)"|(\w+)', macros[name])
        return "".join(text or expand(inner) for text, inner in parts)

    others = "_2(_4)?$|REPLACEABLE|^ALLOCATION$|^STRING$"  # of earlier and later versions, or parts
    return {expand(name) for name in macros if not re.search(others, name)}


@pytest.mark.skipif(not (TOOLKIT / "cudnn.h").exists(), reason="needs a CUDA toolkit with cuDNN")
def test_paddle_3_declares_every_function_as_the_adapter_names_it(tmp_path):
    """Its headers are compiled as for a GPU build. The rest is in the CPU build's libraries."""
    output = tmp_path / "uses.o"
    folders = (INCLUDE, TOOLKIT, TOOLKIT / "cccl")
    options = ("-std=c++17", "-w", "-fno-access-control", "-DPADDLE_WITH_CUDA", "-c", "-o", output)
    source = Path(__file__).with_name("uses_paddle_3.cc")
    succeeded(run("c++", *options, *(f"-I{folder}" for folder in folders), source))
    declared = symbols("-u", output)
    exported = symbols(
        "-D", "--defined-only", BUILD.library, INCLUDE.parent / "libs/libphi_core.so"
    )
    wanted = adapters_symbols()
    assert len(wanted) == 21
    assert wanted - declared - exported == set()


def test_a_cache_that_is_left_out_preallocates_nothing(script, tmp_path):
    core, library = INCLUDE.parent / "libs/libphi_core.so", tmp_path / "libfills.so"
    absent = adapters_symbols() - symbols("-D", "--defined-only", core)
    stubs = [f"-Wl,--defsym={name}=never_called" for name in absent]
    source = Path(__file__).with_name("fills_a_cache.cc")
    options = ("-std=c++17", "-w", "-shared", "-fPIC", f"-I{INCLUDE}", f"-Wl,-rpath,{core.parent}")
    succeeded(run("c++", *options, source, core, *stubs, "-o", library))
    path = script("""
        import ctypes, sys
        from tessalloc._native import core

        if sys.argv[2] == "attached":
            path = core.packaged("lib/libtessalloc_paddle.so")
            ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL).tessalloc_paddle_attach(
                None, sys.argv[1].encode()
            )
        library = ctypes.CDLL(sys.argv[1])
        for pool, mib in (("small", 2), ("large", 20)):
            flag = f"_ZN12paddle_flags32FLAGS_{pool}_pool_pre_alloc_in_mbE"
            ctypes.c_uint64.in_dll(library, flag).value = mib
        print(*(library.preallocated_bytes(is_for_graph) >> 20 for is_for_graph in (False, True)))
    """)
    assert succeeded(run(sys.executable, path, library, "stock")).split() == ["22", "22"]
    assert succeeded(run(sys.executable, path, library, "attached")).split() == ["0", "22"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("  int8_t device{0};", "  int16_t device{0};"),
        ("  size_t device_type_id_;", "  size_t device_type_id_;\n  std::string name_;"),
        ("AllocationType : int8_t", "AllocationType : int"),
        ("  std::string DebugString", "  virtual std::string DebugString"),
    ],
)
def test_another_layout_of_a_place_is_refused(tmp_path, old, new):
    assert BUILD.layout_problem() is None
    build = tessalloc.paddle.Build("3.9.0", True, tmp_path / "base/libpaddle.so")
    assert "comes without" in build.layout_problem()
    header = tmp_path / "include/paddle/phi/common/place.h"
    header.parent.mkdir(parents=True)
    text = (INCLUDE / "paddle/phi/common/place.h").read_text()
    header.write_text(text)
    assert build.layout_problem() is None
    header.write_text(text.replace(old, new))
    assert "phi::Place" in build.layout_problem()
