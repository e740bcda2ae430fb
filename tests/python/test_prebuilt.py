"""Which torch gets a shim from the wheel, and the checks of scripts/wheel.

scripts/test-wheel trains with the real wheel.
"""

import json
import pwd
import re
import zipfile

import pytest
import torch

from conftest import run
from programs import succeeded
from release import ROOT, check
from tessalloc import TessallocError
from tessalloc._adapters.torch import prebuilt_shims, shim, toolchain, versions


@pytest.fixture
def include(monkeypatch, tmp_path):
    """The headers of a torch for which the wheel has shims. There is no compiler."""
    (real, *_), copy = toolchain.torch_include_dirs(), tmp_path / "include"
    options = prebuilt_shims.options(real)
    assert len(options) == 2
    for name in options:
        (copy / name).parent.mkdir(parents=True)
        (copy / name).write_bytes((real / name).read_bytes())
    build = prebuilt_shims.identity(vars(torch.version), torch.compiled_with_cxx11_abi())
    entry = {"build": build, "options": options, "shims": {"torch": "gpu.so", "cpu": "cpu.so"}}
    (tmp_path / "index.json").write_text(json.dumps([entry]))
    monkeypatch.setattr(prebuilt_shims, "packaged", lambda _: tmp_path / "index.json")
    monkeypatch.setattr(toolchain, "torch_include_dirs", lambda: [copy])
    monkeypatch.delenv(prebuilt_shims.SWITCH, raising=False)
    monkeypatch.setenv("TESSALLOC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    return copy


def needs_the_compiler():
    for build in (shim.build, shim._build_for_cpu):
        with pytest.raises(TessallocError, match=r"no-such-compiler was not found.*CXX"):
            build()
    return shim.prebuilt() is None


@pytest.mark.each_torch
def test_a_known_build_needs_no_compiler_and_no_cache(include, tmp_path):
    assert (shim.build(), shim._build_for_cpu()) == (tmp_path / "gpu.so", tmp_path / "cpu.so")
    for header in list(include.rglob("*.h")):
        header.unlink()
    assert shim.build() == tmp_path / "gpu.so"
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (torch, "__version__", torch.__version__.partition("+")[0]),
        (torch.version, "git_version", "Unknown"),
        (torch.version, "cuda", "12.6"),
        (torch.version, "debug", True),
        (torch, "compiled_with_cxx11_abi", lambda: False),
    ],
)
def test_another_build_compiles_its_own(include, monkeypatch, capsys, owner, name, value):
    monkeypatch.setattr(owner, name, value)
    assert needs_the_compiler()
    assert "compiling" not in capsys.readouterr().err


def test_a_build_with_other_options_compiles_its_own(include):
    with next(include.rglob("cmake_macros.h")).open("a") as header:
        header.write("#define C10_USE_GLOG\n")
    assert needs_the_compiler()


def test_the_switch_as_people_type_it(include, monkeypatch):
    for text in ("1", " True ", "ON"):
        monkeypatch.setenv(prebuilt_shims.SWITCH, text)
        assert needs_the_compiler()
    for text in ("", "0", "off "):
        monkeypatch.setenv(prebuilt_shims.SWITCH, text)
        assert shim.prebuilt()
    monkeypatch.setenv(prebuilt_shims.SWITCH, "always")
    with pytest.raises(ValueError, match="TESSALLOC_COMPILE_SHIMS must be 1 or 0"):
        shim.prebuilt()


def test_a_user_without_a_home_is_told_to_name_a_cache(monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", "TESSALLOC_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.setenv(prebuilt_shims.SWITCH, "1")
    with pytest.raises(TessallocError, match="Set TESSALLOC_CACHE_DIR"):
        shim.build()


def test_the_scripts_read_the_versions_as_the_package_does():
    lists = ('"${SHIM_TORCHES[@]}"', "$(torches_with pluggable)", '"${TORCHES_BETWEEN[@]}"')
    commands = "source scripts/setup.sh" + "".join(f"; echo {each}" for each in lists)
    output = succeeded(run("bash", "-c", commands, cwd=ROOT))
    shims, pluggable, between = (tuple(line.split()) for line in output.splitlines())
    assert (shims, pluggable) == (versions.SHIM, versions.PLUGGABLE)
    last_patches = {toolchain.release(version): version for version in shims}
    assert between == tuple(last_patches.values())[1:-1]


def test_the_manual_names_the_versions_that_have_a_shim():
    rows = re.findall(r"^\| \d.*", (ROOT / "docs/install.md").read_text(), re.MULTILINE)
    assert tuple(re.findall(r"\b2\.\d\d+\.\d+", " ".join(rows))) == versions.SHIM


def test_versions_h_has_the_same_range_and_no_other_source_compares_versions():
    header = ROOT / "torch_ext/versions.h"
    oldest, newest = (
        "{}{:02}".format(*toolchain.release(each))
        for each in (versions.OLDEST_SHIM, versions.NEWEST)
    )
    assert f"TESSALLOC_HAS_SHIM (TESSALLOC_TORCH >= {oldest})" in header.read_text()
    assert f"TESSALLOC_KNOWS_SAVED_VARIABLE (TESSALLOC_TORCH <= {newest})" in header.read_text()
    sources = (path for path in ROOT.glob("torch_*/**/*") if path.suffix in (".cpp", ".h"))
    comparison = re.compile(r"\b(TESSALLOC_TORCH|TORCH_VERSION_\w+)\b")
    assert [path for path in sources if comparison.search(path.read_text())] == [header]


def test_the_check_finds_what_would_fail_on_another_machine(script, tmp_path):
    source = script(
        f"""
        void _ZSt5newerv(void);
        const char* where(void) {{ _ZSt5newerv(); return "{ROOT}/build/a.h"; }}
        """,
        "a.c",
    )
    succeeded(run("cc", "-shared", "-fPIC", "-Wl,-rpath,/opt/gcc", "-o", tmp_path / "a.so", source))
    with zipfile.ZipFile(
        wheel := tmp_path / "tessalloc-1-py3-none-linux_x86_64.whl", "w"
    ) as zipped:
        zipped.write(tmp_path / "a.so", "tessalloc/lib/libtessalloc.so")
    found = "\n".join(check.faults(wheel, ["2.16.0"]))
    for fault in (
        *("does not end in", "needs _ZSt5newerv", "libraries in /opt/gcc", f"names {ROOT}"),
        *("jemalloc/COPYING is missing", "shim for torch 2.16.0 is missing"),
    ):
        assert fault in found
    assert "libtessalloc.so is missing" not in found


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [(["mac"], "no part called mac"), (["linux", "2.9.1"], "no shim for torch 2.9.1")],
)
def test_the_script_refuses_odd_arguments(arguments, complaint):
    result = run(ROOT / "scripts/wheel", *arguments)
    assert result.returncode == 2 and complaint in result.stderr
