"""Where the headers and libraries for compiling against the installed torch are."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from tessalloc._support.errors import TessallocError


def _torch_folder() -> Path:
    import torch

    return Path(torch.__file__).parent


def torch_library_dir() -> Path:
    return _torch_folder() / "lib"


def _torch_prefix() -> Path:
    """The package itself in a wheel; conda links the libraries to its environment's."""
    return (torch_library_dir() / "libc10.so").resolve().parent.parent


def torch_include_dirs() -> list[Path]:
    include = _torch_prefix() / "include"
    return [include, include / "torch/csrc/api/include"]


def release(torch_version: str) -> tuple[int, ...]:
    """(2, 17) for "2.17.0", "2.17.0.dev20270101+cu132" or "2.17a0+git1234567"."""
    return tuple(map(int, re.findall(r"\d+", torch_version)[:2]))


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX", "")) or ["c++"]


def compile_flags(torch_version: str) -> list[str]:
    """For the shim, but for its folders and libraries. torch's headers need C++20 from 2.14."""
    standard = 20 if release(torch_version) >= (2, 14) else 17
    return [f"-std=c++{standard}", "-O2", "-DNDEBUG", "-fPIC", "-fno-plt"]


def _cuda_header_folders() -> Iterator[Path]:
    """Those that came with torch first, since they have its version."""
    packages = _torch_folder().parent
    yield from sorted(packages.glob("nvidia/cu[0-9]*/include"))
    yield packages / "nvidia/cuda_runtime/include"
    yield from sorted(_torch_prefix().glob("targets/*/include"))  # conda's
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if root := os.environ.get(variable):
            yield Path(root, "include")
    yield Path("/usr/local/cuda/include")
    yield from sorted(packages.glob("triton/backends/nvidia/include"))
    yield Path("/usr/include")


def cuda_include_dirs() -> list[Path]:
    """The runtime's headers, and the compiler's `crt` ones that NVIDIA's runtime wheel lacks."""
    folders = []
    for header in ("cuda_runtime_api.h", "crt/host_defines.h"):
        folder = next((path for path in _cuda_header_folders() if (path / header).exists()), None)
        if folder is None:
            raise TessallocError(
                f"the CUDA header {header} was not found. Set CUDA_HOME to a CUDA toolkit, "
                "or with conda install cuda-cudart-dev and cuda-crt"
            )
        folders.append(folder)
    # The compiler already searches /usr/include, and naming it breaks #include_next.
    return [folder for folder in dict.fromkeys(folders) if folder != Path("/usr/include")]
