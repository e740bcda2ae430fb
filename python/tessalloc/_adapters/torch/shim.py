"""Finds or compiles, and loads, the C++ shims that fit the installed torch."""

import ctypes
import functools
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from tessalloc._adapters.torch import prebuilt_shims, toolchain, versions
from tessalloc._native import core
from tessalloc._support.errors import TessallocError
from tessalloc._support.package import packaged
from tessalloc.host import malloc

CURE = f'pip install "torch=={versions.NEWEST}.*"'
_Command = Callable[[str, list[Path], Path, Path], list[str]]
_GET_COMPILER = "Install g++ 11 or later, or name a C++20 compiler in CXX"
_COMPILE_SECONDS = 900
_SEAL_BYTES = hashlib.sha256().digest_size


class CompileError(TessallocError):
    """The compiler ran, and made no shim."""


def refusal() -> str | None:
    """Why the installed torch's GPUs cannot be served, if they cannot."""
    try:
        import torch
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise TessallocError(f"torch is not installed. Run: {CURE}") from None
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is not a CUDA build. Install one: {CURE}"
    if toolchain.release(torch.__version__) < toolchain.release(versions.OLDEST_SHIM):
        return (
            f"this Tessalloc needs torch {versions.OLDEST_SHIM} or later, not {torch.__version__}. "
            f"Run: {CURE}"
        )
    return None


def is_untested() -> bool:
    """Whether torch is newer than any we know, or a nightly, which lies between two releases."""
    import torch

    is_newer = toolchain.release(torch.__version__) > toolchain.release(versions.NEWEST)
    return is_newer or bool(re.match(r"[\d.]+(a|b|rc|dev)", torch.__version__))


def _cache_folder() -> Path:
    folder = os.environ.get("TESSALLOC_CACHE_DIR") or Path(
        os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tessalloc"
    )
    try:
        return Path(folder).expanduser().absolute()
    except RuntimeError:  # a container's user may have no home, which is like a read-only one
        return Path(os.path.devnull, folder)


def cached_path(kind: str = "torch", library: str = "libc10_cuda.so") -> Path:
    """Named for all that its binary interface depends on, so a stale build is never loaded."""
    import torch

    c10_size = (toolchain.torch_library_dir() / library).stat().st_size
    build = (torch.__version__, torch.version.git_version, torch.version.cuda, c10_size)
    digest = hashlib.sha256(repr((build, platform.machine(), platform.libc_ver())).encode())
    for sources in ("torch_ext", "include/tessalloc"):
        for source in sorted(filter(Path.is_file, packaged(sources).rglob("*"))):
            digest.update(source.read_bytes())
    return _cache_folder() / f"{kind}-{torch.__version__}-{digest.hexdigest()[:16]}.so"


def as_one_source() -> str:
    """Nearly all the time goes into torch's headers, so they are read only once."""
    sources = sorted(packaged("torch_ext").glob("*.cpp"))
    return "".join(f"#include <{source.name}>\n" for source in sources)


def cpu_source() -> str:
    return packaged("torch_ext/cpu/cpu_allocator.cpp").read_text()


def _compiler(version: str, includes: list[Path], output: Path) -> list[str]:
    return [
        *toolchain.compiler(),
        *toolchain.compile_flags(version),
        *("-shared", "-fvisibility=hidden", "-o", str(output)),
        *(f"-isystem{folder}" for folder in includes),
        *(f"-I{packaged(folder)}" for folder in ("include", "torch_ext")),
        *("-xc++", "-"),
    ]


def compile_command(version: str, includes: list[Path], libraries: Path, output: Path) -> list[str]:
    """For that torch. It reads `as_one_source()` from its input."""
    return [
        *_compiler(version, [*includes, *toolchain.cuda_include_dirs()], output),
        # All of these are loaded before the shim, so it needs no search path.
        *(f"-L{packaged('lib')}", "-ltessalloc"),
        *(f"-L{libraries}", "-lc10", "-lc10_cuda", "-ltorch_cpu", "-ltorch_cuda"),
    ]


def _cpu_command(version: str, includes: list[Path], libraries: Path, output: Path) -> list[str]:
    late = packaged(malloc.LATE).parent
    return [
        *_compiler(version, includes, output),
        *(f"-I{late}", f"-L{late}", "-ltessalloc_late", f"-L{libraries}", "-lc10"),
    ]


def _compile(command_for: _Command, source: str, output: Path) -> None:
    import torch

    folders = (toolchain.torch_include_dirs(), toolchain.torch_library_dir())
    command = command_for(torch.__version__, *folders, output)
    command.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
    failed = f"compiling for torch {torch.__version__} failed"
    output.unlink(missing_ok=True)
    try:
        result = subprocess.run(
            command,
            input=source,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_COMPILE_SECONDS,
        )
    except OSError as error:
        raise TessallocError(
            f"cannot run the compiler {command[0]}: {error}. {_GET_COMPILER}"
        ) from None
    except subprocess.TimeoutExpired:
        raise CompileError(f"{failed}: it took over {_COMPILE_SECONDS} seconds") from None
    if result.returncode != 0 or not output.exists():
        advice = (
            "" if is_untested() else f". {_GET_COMPILER}."
        )  # or the headers are the likelier cause
        raise CompileError(f"{failed}{advice}\n{result.stderr[-4000:]}")


def _seal(path: Path) -> None:
    """Appends a digest, which the loader ignores. Loading a truncated library is a crash."""
    content = path.read_bytes()
    path.write_bytes(content + hashlib.sha256(content).digest())


def _is_whole(path: Path) -> bool:
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_SEAL_BYTES]).digest() == content[-_SEAL_BYTES:]


def alone_with(path: Path) -> AbstractContextManager[object]:
    """One rank makes this file of the cache, and the others wait."""
    from filelock import FileLock  # here, since its import is slow and most starts do without

    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_name(f"{path.name}.lock"))


def _compile_unless_cached(path: Path, command_for: _Command, source: str) -> Path:
    if _is_whole(path):
        return path
    if not shutil.which(program := toolchain.compiler()[0]):  # before anything is said or written
        raise TessallocError(f"the compiler {program} was not found. {_GET_COMPILER}")
    try:
        with alone_with(path):
            if not _is_whole(path):
                when = "again, since the cached file is damaged" if path.exists() else "once"
                print(f"tessalloc: compiling {path.name}, {when}", file=sys.stderr, flush=True)
                partial = path.with_suffix(".partial")
                _compile(command_for, source, partial)
                _seal(partial)
                partial.replace(path)
    except OSError as error:
        raise TessallocError(
            f"cannot write to {path.parent}: {error}. Set TESSALLOC_CACHE_DIR to a writable folder"
        ) from None
    return path


def prebuilt() -> Path | None:
    """The wheel's own shim for the installed torch's GPUs, if it has one for that very build."""
    return prebuilt_shims.find("torch")


def build() -> Path:
    """The shim for the installed torch's GPUs, compiled first unless it is prebuilt or cached."""
    if reason := refusal():
        raise TessallocError(reason)
    return prebuilt() or _compile_unless_cached(cached_path(), compile_command, as_one_source())


def _build_for_cpu() -> Path:
    if path := prebuilt_shims.find("cpu"):
        return path
    return _compile_unless_cached(cached_path("cpu", "libc10.so"), _cpu_command, cpu_source())


def build_all() -> list[Path]:
    """Those that this torch can use, with the one for GPUs first."""
    for_gpus = [] if refusal() else [build()]
    return for_gpus + ([_build_for_cpu()] if malloc.built(malloc.LATE) else [])


def _open(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise TessallocError(f"{error}. Delete {path}, and it will be compiled again") from None


def load_from(path: Path) -> ctypes.CDLL:
    core.library()
    shim = _open(path)
    shim.tessalloc_torch_install.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_int]
    shim.tessalloc_torch_core.restype = ctypes.c_void_p
    shim.tessalloc_torch_settings.restype = ctypes.c_char_p
    return shim


@functools.cache
def load() -> ctypes.CDLL:
    return load_from(build())


def serve_cpu_tensors() -> None:
    if not malloc.built(malloc.LATE):
        raise TessallocError(malloc.NOT_BUILT)
    path = _build_for_cpu()
    malloc.load_late()
    _open(path).tessalloc_torch_cpu_install()
