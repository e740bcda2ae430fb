"""Compiles and links the shim for each torch version given, from its wheel's headers and libraries.
Installing each with its CUDA libraries would take 7 GiB."""

import shutil
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from simgpu import ROOT
from tessalloc import _shim, _toolchain


def unpacked(version):
    folder = ROOT / "build" / f"headers-{version}"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            download = ("download", "-q", "--no-deps", "-d", scratch, f"torch=={version}")
            subprocess.run([sys.executable, "-m", "pip", *download], check=True)
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                wanted = ("torch/include/", "torch/lib/libc10", "torch/lib/libtorch_cuda.so")
                wanted += ("torch/lib/libtorch_cpu.so",)
                wheel.extractall(
                    scratch, [name for name in wheel.namelist() if name.startswith(wanted)]
                )
            shutil.move(Path(scratch, "torch"), folder)
    return folder


def compiles(version):
    folder = unpacked(version)
    includes = [folder / "include", folder / "include/torch/csrc/api/include"]
    command = _shim.compile_command(version, includes, folder / "lib", folder / "shim.so")
    # A pure virtual function that is not overridden, or a symbol that has moved, must fail here.
    strict = ["-O0", "-Wall", "-Wextra", "-Werror", "-Wl,--no-undefined", *map(str, runtime)]
    status = subprocess.run(
        [*command, "-xnone", *strict], input=_shim.as_one_source(), text=True
    ).returncode
    print(f"torch {version}: {'FAILED' if status else 'compiles'}")
    return status == 0


runtime = list(_toolchain.cuda_include_dirs()[0].parent.glob("lib*/libcudart.so.*"))[:1]
with ThreadPoolExecutor(2) as threads:
    sys.exit(not all(list(threads.map(compiles, sys.argv[1:]))))
