"""NCCL_GRAPH_REGISTER, by the version of the NCCL that is loaded."""

import os
import sys

import pytest

from conftest import run
from programs import succeeded
from tessalloc._adapters import nccl
from tessalloc._native import core

VARIABLE = "NCCL_GRAPH_REGISTER"


@pytest.mark.parametrize(
    ("version", "variables", "settings", "expected", "warns"),
    [
        (22705, {}, "", "0", False),
        (22802, {VARIABLE: ""}, "", "0", False),
        (None, {}, "", "0", False),
        (22809, {}, "", "0", False),
        (22902, {}, "", None, False),
        (22902, {VARIABLE: "1"}, "", "1", False),
        (22705, {VARIABLE: "0"}, "", "0", False),
        (22705, {VARIABLE: "1"}, "", "1", True),
        (None, {VARIABLE: "1"}, "segments:expandable,slack:1%", "1", True),
        (22705, {VARIABLE: "1"}, "segments:plain", "1", False),
        (22705, {"TESSALLOC_CONF": "slack:1%; Segments = 'Plain'"}, "", None, False),
        (22705, {"TESSALLOC_CONF": "segments:plain"}, "segments:expandable", "0", False),
    ],
)
def test_only_an_old_nccl_on_mapped_memory_is_held_back(
    monkeypatch, capsys, version, variables, settings, expected, warns
):
    monkeypatch.setenv("TESSALLOC_CONF", variables.get("TESSALLOC_CONF", ""))  # for the core
    monkeypatch.setattr(os, "environ", dict(variables))
    monkeypatch.setattr(nccl, "loaded_version", lambda: version)
    for _ in range(2):
        in_force = nccl.protect_captured_collectives(settings)
    is_unsafe = expected == "1" and version != 22902
    assert in_force == settings or warns
    assert core.switches(in_force).plain_segments or not is_unsafe
    assert os.environ.get(VARIABLE) == expected
    assert capsys.readouterr().err.count("before 2.29.2") == warns


def test_the_version_is_that_of_the_loaded_library(script, tmp_path):
    source = script("int ncclGetVersion(int* out) { *out = 22705; return 0; }", "nccl.c")
    library = tmp_path / "library.so"
    succeeded(run("cc", "-shared", "-fPIC", "-Wl,-soname,libnccl.so.2", "-o", library, source))
    job = script(f"""
        import ctypes
        from tessalloc._adapters import nccl
        print(nccl.loaded_version())
        ctypes.CDLL("{library}")
        print(nccl.loaded_version())
    """)
    assert succeeded(run(sys.executable, job)).split() == ["None", "22705"]
