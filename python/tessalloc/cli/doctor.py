"""`tessalloc doctor`: checks what a job depends on, and names the cure for each fault."""

import importlib.util
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from tessalloc import paddle
from tessalloc._adapters.torch import route, shim, trial
from tessalloc._native import core, driver
from tessalloc._native.structs import JEMALLOC_ALL
from tessalloc._os import processes
from tessalloc._support import gpu_side
from tessalloc._support.errors import TessallocError
from tessalloc._support.sizes import format_size
from tessalloc.cli import launch
from tessalloc.host import diagnosis, malloc, sampling
from tessalloc.torch import OTHER_BACKEND

OK, WARNING, PROBLEM = "ok", "warning", "problem"
_FEW_DESCRIPTORS = 1024


@dataclass
class Finding:
    level: str
    topic: str
    text: str


def _settings() -> Finding:
    try:
        core.switches()
    except ValueError as error:
        return Finding(PROBLEM, "settings", f"{error}. Correct or unset TESSALLOC_CONF")
    return Finding(OK, "settings", os.environ.get("TESSALLOC_CONF") or "the defaults")


def _gpus() -> Iterator[Finding]:
    try:
        version, gpus = driver.version(), driver.gpus()
    except TessallocError as error:
        cure = "Install NVIDIA's driver, or start the container with --gpus all"
        yield Finding(WARNING, "driver", f"{error}. {cure}. The host tools work without it")
        return
    yield Finding(OK, "driver", f"CUDA {version}, {len(gpus)} GPU(s)")
    for index, has_virtual_memory in enumerate(gpus):
        if not has_virtual_memory:
            text = "has no virtual memory management, so it cannot be defragmented"
            cure = "Upgrade the driver, or under vGPU turn unified memory on"
            yield Finding(WARNING, "driver", f"GPU {index} {text}. {cure}")


def _import_failure() -> Finding | None:
    try:
        import torch  # noqa: F401
    except Exception as error:
        return Finding(PROBLEM, "framework", f"importing torch fails: {error}. Install it again")
    return None


def _torch_for_host_tools() -> Finding:
    if not importlib.util.find_spec("torch"):
        return Finding(WARNING, "framework", "torch is not installed, so no loader is watched")
    return _import_failure() or Finding(
        OK, "framework", f"torch {sys.modules['torch'].__version__}"
    )


def _torch() -> Iterator[Finding]:
    if broken := _import_failure():
        yield broken
        return
    import torch

    try:
        refusal = route.refusal()
        chosen = None if refusal else route.choose(afresh=True)
    except ValueError as error:
        yield Finding(PROBLEM, "framework", f"{error}. Correct or unset it")
        return
    name = f"torch {torch.__version__}, CUDA {torch.version.cuda}"
    if chosen is None:
        yield Finding(WARNING, "framework", f"only the host tools work: {refusal}")
    elif failure := chosen.failure:
        text = f"only the host tools work, since {failure.reason}\n{failure.details}".strip()
        yield Finding(WARNING if failure.sees_no_gpu else PROBLEM, "framework", text)
        if chosen.missing_shim:
            yield _missing_shim(chosen.missing_shim)
        return
    else:
        passed = ", which is untested but passed the self-check" if chosen.is_untested else ""
        yield Finding(OK, "framework", name + passed)
        yield _route(chosen)
        if torch.cuda.get_allocator_backend() == OTHER_BACKEND:
            text = f"`tessalloc run` leaves the GPUs to backend:{OTHER_BACKEND}"
            cure = "Take it out of PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF"
            yield Finding(WARNING, "backend", f"{text}. {cure}")
    yield _shims(chosen)


def _route(chosen: route.Route) -> Finding:
    if chosen.kind == route.SHIM:
        return Finding(OK, "route", "the shim, which has every feature")
    from tessalloc._adapters.torch.pluggable import refusals

    text = f"PyTorch's pluggable allocator, which lacks: {'; '.join(refusals.lacking())}"
    if shim.refusal():
        return Finding(OK, "route", f"{text}. For those, {refusals.way_to_all()}")
    cure = "get the shim" if chosen.missing_shim else f"unset {route.VARIABLE}"
    return Finding(OK, "route", f"{text}. For those, {cure}")


def _missing_shim(failure: trial.Failure) -> Finding:
    return Finding(WARNING, "shim", f"{failure.reason}\n{failure.details}".strip())


def _shims(chosen: route.Route | None) -> Finding:
    if chosen and chosen.missing_shim:
        return _missing_shim(chosen.missing_shim)
    if chosen and chosen.kind == route.PLUGGABLE:
        return Finding(OK, "shim", "none is needed")
    try:
        return Finding(OK, "shim", ", ".join(map(str, shim.build_all())) or "none is needed")
    except TessallocError as error:
        return Finding(PROBLEM, "shim", str(error))


def _frameworks() -> Iterator[Finding]:
    if build := paddle.find():
        refusal = paddle.refusal()
        yield Finding(WARNING if refusal else OK, "framework", refusal or f"Paddle {build.version}")
    if importlib.util.find_spec("torch"):
        yield from _torch()
    elif not build:
        yield Finding(WARNING, "framework", f"none is installed. Run: {shim.CURE}")


def _jemalloc_for_tensors() -> Finding:
    whole = "TESSALLOC_CONF=jemalloc:all makes it the malloc of the whole process"
    probe = "from tessalloc._adapters.torch import shim; shim.serve_cpu_tensors()"
    if importlib.util.find_spec("torch") is None:
        return Finding(OK, "jemalloc", f"not in use without PyTorch. {whole}")
    result = subprocess.run([sys.executable, "-c", probe], capture_output=True, errors="replace")
    if "<jemalloc>" in result.stderr:
        said = " ".join(dict.fromkeys(result.stderr.splitlines()))
        return Finding(PROBLEM, "jemalloc", f"{said}. Correct MALLOC_CONF, or set jemalloc:off")
    if result.returncode:
        cause = result.stderr.rpartition("TessallocError: ")[2].strip().partition("\n")[0]
        return Finding(WARNING, "jemalloc", f"it cannot serve CPU tensors: {cause}. {whole}")
    return Finding(OK, "jemalloc", "it serves CPU tensors")


def _jemalloc() -> Iterator[Finding]:
    if not core.switches().jemalloc:
        yield Finding(WARNING, "jemalloc", "turned off. Take jemalloc:off out of TESSALLOC_CONF")
    elif not malloc.built(malloc.PRELOAD):
        yield Finding(PROBLEM, "jemalloc", malloc.NOT_BUILT)
    elif malloc.is_foreign():
        cure = "To use ours, take it out of LD_PRELOAD"
        yield Finding(WARNING, "jemalloc", f"{malloc.provider()} is the malloc here. {cure}")
    elif core.switches().jemalloc != JEMALLOC_ALL:
        yield _jemalloc_for_tensors()
    else:
        probe = "from tessalloc.host import malloc; raise SystemExit(not malloc.is_ours())"
        result = subprocess.run(
            [sys.executable, "-c", probe],
            env=os.environ | launch.variables(retry=False),
            capture_output=True,
            text=True,
            errors="replace",
        )
        if result.returncode or "<jemalloc>" in result.stderr:
            said = " ".join(dict.fromkeys(result.stderr.splitlines())) or "it does not load"
            cure = "Correct MALLOC_CONF, install Tessalloc again here, or set jemalloc:off"
            yield Finding(PROBLEM, "jemalloc", f"{said}. {cure}")
        else:
            yield Finding(OK, "jemalloc", "`tessalloc run` preloads it")


def _limits() -> Iterator[Finding]:
    for each in sampling.shared_resources():
        room = each.limit - each.used
        text = f"{format_size(room)} of {format_size(each.limit)} is free"
        if each.name == sampling.SHM and room <= diagnosis.SMALL_SHM:
            yield Finding(WARNING, each.name, f"{text}. {diagnosis.SHM_CURE}")
        elif each.name != sampling.SHM and room < each.limit / 10:
            yield Finding(WARNING, each.name, f"{text}. End other programs, or raise the limit")
        else:
            yield Finding(OK, each.name, text)
    files, most = processes.open_file_limits()
    if files <= _FEW_DESCRIPTORS:
        text = f"{files} for each process (at most {most}). {diagnosis.DESCRIPTORS_CURE}"
        yield Finding(WARNING, sampling.DESCRIPTORS, text)
    else:
        yield Finding(OK, sampling.DESCRIPTORS, f"{files} for each process")
    if (addresses := processes.address_space_limit()) is not None:
        text = f"limited to {format_size(addresses)}, and CUDA reserves far more than it uses"
        yield Finding(WARNING, "address space", f"{text}. Run: ulimit -v unlimited")


def examine() -> Iterator[Finding]:
    yield (settings := _settings())
    if gpu_side.IS_OFF:
        yield Finding(WARNING, "system", gpu_side.NOTICE)
        yield _torch_for_host_tools()
    else:
        yield from _gpus()
        yield from _frameworks()
        if settings.level == OK:
            yield from _jemalloc()
    yield from _limits()


def report() -> bool:
    """Prints each finding as it is made, and says whether none was a problem."""
    levels = set()
    for finding in examine():
        print(f"{finding.level:8} {finding.topic}: {finding.text}", flush=True)
        levels.add(finding.level)
    return PROBLEM not in levels
