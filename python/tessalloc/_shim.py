"""Compiles, caches and loads the C++ shim that fits the installed torch."""

import ctypes
import fcntl
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path

from tessalloc import _core, _toolchain
from tessalloc._core import TessallocError

SUPPORTED = ("2.10", "2.11", "2.12", "2.13", "2.14")


def _check_torch() -> None:
    cure = f'pip install "torch=={SUPPORTED[-1]}.*"'
    try:
        import torch
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise TessallocError(f"torch is not installed. Run: {cure}") from None
    if torch.version.cuda is None:
        raise TessallocError(f"torch {torch.__version__} is not a CUDA build. Install one: {cure}")
    if ".".join(torch.__version__.split(".")[:2]) not in SUPPORTED:
        raise TessallocError(
            f"this Tessalloc supports torch {SUPPORTED[0]} to {SUPPORTED[-1]}, "
            f"not {torch.__version__}. Upgrade Tessalloc, or run: {cure}"
        )


def _cached_path() -> Path:
    """Named for all that its binary interface depends on, so a stale build is never loaded."""
    import torch

    c10_size = (_toolchain.torch_library_dir() / "libc10_cuda.so").stat().st_size
    build = (torch.__version__, torch.version.git_version, torch.version.cuda, c10_size)
    digest = hashlib.sha256(repr((build, platform.machine(), platform.libc_ver())).encode())
    for sources in ("torch_ext", "include/tessalloc"):
        for source in sorted(_core.packaged(sources).iterdir()):
            digest.update(source.read_bytes())
    folder = os.environ.get("TESSALLOC_CACHE_DIR") or Path(
        os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tessalloc"
    )
    name = f"torch-{torch.__version__}-{digest.hexdigest()[:16]}.so"
    return Path(folder).expanduser().absolute() / name


def as_one_source() -> str:
    """Nearly all the time goes into torch's headers, so they are read only once."""
    sources = sorted(_core.packaged("torch_ext").glob("*.cpp"))
    return "".join(f"#include <{source.name}>\n" for source in sources)


def compile_command(version: str, includes: list[Path], libraries: Path, output: Path) -> list[str]:
    """For that torch. It reads `as_one_source()` from its input."""
    return [
        *shlex.split(os.environ.get("CXX") or "c++"),
        *_toolchain.compile_flags(version),
        *("-shared", "-fvisibility=hidden"),
        *(f"-I{_core.packaged(folder)}" for folder in ("include", "torch_ext")),
        *(f"-isystem{folder}" for folder in (*includes, *_toolchain.cuda_include_dirs())),
        *("-xc++", "-"),
        # All of these are loaded before the shim, so it needs no search path.
        *(f"-L{_core.packaged('lib')}", "-ltessalloc"),
        *(f"-L{libraries}", "-lc10", "-lc10_cuda", "-ltorch_cuda"),
        *("-o", str(output)),
    ]


def _compile(output: Path) -> None:
    import torch

    folders = (_toolchain.torch_include_dirs(), _toolchain.torch_library_dir())
    command = compile_command(torch.__version__, *folders, output)
    command.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
    cure = "Install g++ 11 or later, or name a C++20 compiler in CXX"
    try:
        result = subprocess.run(
            command, input=as_one_source(), capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise TessallocError(f"cannot run the compiler {command[0]}: {error}. {cure}") from None
    if result.returncode != 0:
        raise TessallocError(
            f"compiling for torch {torch.__version__} failed. {cure}.\n{result.stderr[-4000:]}"
        )


def build() -> Path:
    """The shim for the installed torch, compiled first unless it is cached."""
    _check_torch()
    path = _cached_path()
    if path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # one rank compiles, the others wait
            if not path.exists():
                print(f"tessalloc: compiling {path.name}, once", file=sys.stderr, flush=True)
                partial = path.with_suffix(".partial")
                _compile(partial)
                partial.replace(path)
    except OSError as error:
        raise TessallocError(
            f"cannot write to {path.parent}: {error}. Set TESSALLOC_CACHE_DIR to a writable folder"
        ) from None
    return path


@functools.cache
def load() -> ctypes.CDLL:
    path = build()
    _core.library()
    try:
        shim = ctypes.CDLL(str(path))
    except OSError as error:
        raise TessallocError(f"{error}. Delete {path}, and it will be compiled again") from None
    shim.tessalloc_torch_install.argtypes = [ctypes.c_void_p]
    shim.tessalloc_torch_core.restype = ctypes.c_void_p
    return shim
