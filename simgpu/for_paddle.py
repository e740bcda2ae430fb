"""Builds the simulated GPU for the installed GPU wheel of Paddle, with no need of torch."""

import functools
import importlib.metadata
import os
import subprocess
from pathlib import Path

import simgpu
from simgpu import static_runtime

_FOLDER = simgpu.ROOT / "build/simgpu-paddle"


def _installed(package: str, path: str) -> Path:
    return Path(str(importlib.metadata.distribution(package).locate_file(path)))


def _cuda_include_dirs() -> list[Path]:
    return [
        _installed(f"nvidia-cuda-{part}-cu12", f"nvidia/cuda_{part}/include")
        for part in ("runtime", "nvcc")
    ]


@functools.cache
def _build() -> list[Path]:
    # The headers are those of the first environment to build it, and the same in all.
    if not (_FOLDER / "libsimgpu_paddle.so").exists():
        includes = ";".join(map(str, _cuda_include_dirs()))
        options = (
            "-DCMAKE_CXX_FLAGS=-O1",
            "-DCMAKE_UNITY_BUILD=ON",
            "-DCMAKE_UNITY_BUILD_BATCH_SIZE=0",
            f"-DTESSALLOC_CUDA_INCLUDE={includes}",
        )
        command = ("cmake", "-S", Path(__file__).parent, "-B", _FOLDER, *options)
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    target = ("--target", "simgpu_paddle", "--parallel", str(os.cpu_count()))
    subprocess.run(("cmake", "--build", _FOLDER, *target), check=True, stdout=subprocess.DEVNULL)
    return [_FOLDER / "libsimgpu_paddle.so", _FOLDER / "libcuda.so.1"]


@functools.cache
def _static_runtimes() -> Path:
    """A folder with a table of entry points for each library that holds a runtime."""
    folder = _FOLDER / importlib.metadata.version("paddlepaddle-gpu")
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("base/libpaddle.so", "libs/libphi.so"):  # 2.4 has neither
        library = _installed("paddlepaddle-gpu", f"paddle/{name}")
        table = folder / f"{library.name}.txt"
        if library.exists() and not table.exists():
            found = static_runtime.entry_points(library)
            table.write_text("".join(f"{at:x} {function}\n" for function, at in found.items()))
    return folder


def environment(**settings: int) -> dict[str, str]:
    """As `simgpu.environment`."""
    with simgpu.alone_in(_FOLDER):
        return simgpu.preloading(_build(), {**settings, "static_runtimes": _static_runtimes()})
