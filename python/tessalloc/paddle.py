"""Puts Paddle on Tessalloc. That must begin before Paddle is imported, so this does not import it.

`tessalloc run` and `tessalloc env` do it all; scripts need this module only without them.
"""

import atexit
import contextlib
import ctypes
import importlib
import importlib.util
import os
import re
import runpy
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from tessalloc._adapters import nccl
from tessalloc._native import core
from tessalloc._os import libraries
from tessalloc._support import gpu_side, notices
from tessalloc._support.errors import TessallocError, ending_the_job
from tessalloc._support.package import packaged
from tessalloc._training import progress, summary
from tessalloc.host import malloc

_NOT_INSTALLED = "Paddle is not installed. Run: pip install paddlepaddle-gpu"
_UNSUPPORTED = "Tessalloc supports Paddle 2.4 to 3, not {}"
# The data members of phi::Place, as paddle_ext/attach.h copies them.
_PLACE = [("int8_t", "device"), ("AllocationType", "alloc_type_"), ("size_t", "device_type_id_")]
_PLACE_HEADER = "include/paddle/phi/common/place.h"
_ALLOCATES_ON_CPU = "_ZN6paddle6memory10allocation12CPUAllocator12AllocateImplEm"
_REMAPPING_ALLOCATOR = "use_vmm_auto_growth_best_fit_allocator_v2"  # a later Paddle's default
# Each of these values takes Paddle off the cache that Tessalloc replaces.
_OTHER_ALLOCATORS = (
    ("allocator_strategy", "naive_best_fit"),
    ("allocator_strategy", "thread_local"),
    ("use_auto_growth_v2", True),
    ("use_cuda_malloc_async_allocator", True),
    ("use_cuda_managed_memory", True),
    ("use_stream_safe_cuda_allocator", False),
    ("use_system_allocator", True),
    ("use_virtual_memory_auto_growth", True),
    (_REMAPPING_ALLOCATOR, True),
)


@dataclass(frozen=True)
class Build:
    """An installed Paddle."""

    version: str
    has_cuda: bool
    library: Path | None

    @property
    def is_supported(self) -> bool:
        return (2, 4) <= self.release < (4, 0) and self.library is not None

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.version)[:2]))

    def layout_problem(self) -> str | None:
        """Why the adapter's copy of phi::Place may not be this build's."""
        header = (self.library or Path("missing/libpaddle.so")).parents[1] / _PLACE_HEADER
        if not header.exists():
            is_known = self.release <= (3, 3)
            return None if is_known else f"Paddle {self.version} comes without {_PLACE_HEADER}"
        text = re.sub(r"//.*", "", header.read_text(errors="replace"))
        place = re.search(r"(?ms)^class (?:\w+ )?Place \{(.*?)^\};", text)
        body = place[1] if place else ""
        members = re.findall(r"(?m)^  (\w[^(){};=\n]*) (\w+)(?:\{.*\}| = .*|\[.*\])?;", body)
        if members == _PLACE and "virtual" not in body and "AllocationType : int8_t" in text:
            return None
        return f"Paddle {self.version} lays phi::Place out in a way that Tessalloc does not know"


@dataclass(frozen=True)
class _Attachment:
    allocator: ctypes.c_void_p
    adapter: ctypes.CDLL
    settings: str


_has_begun = False
_attachment: _Attachment | None = None
_obstacle: str | None = None


def find(folder: Path | None = None) -> Build | None:
    """The Paddle in that package folder, or else the one that would be imported."""
    if folder is None:
        spec = importlib.util.find_spec("paddle")
        return find(Path(spec.origin).parent) if spec and spec.origin else None
    facts = {}
    for path in (folder / "version/__init__.py", folder / "version.py"):
        if path.exists():
            with contextlib.suppress(ImportError):  # another package of this name
                facts = runpy.run_path(str(path))
    if "full_version" not in facts:
        return None
    has_cuda = str(facts.get("cuda_version"))[:1].isdigit()
    return Build(facts["full_version"], has_cuda, next(folder.glob("*/libpaddle.so"), None))


def refusal() -> str | None:
    """Why the installed Paddle's GPU tensors would not be Tessalloc's, without importing it."""
    build = find()
    if build is None:
        return _NOT_INSTALLED
    if not build.is_supported:
        return _UNSUPPORTED.format(build.version)
    return (
        build.layout_problem()
        if build.has_cuda
        else f"Paddle {build.version} has no CUDA, so only the host tools work"
    )


def install(**settings: object) -> None:
    """Imports Paddle, with Tessalloc as its GPU allocator. Call it before `import paddle`.

    `settings` override TESSALLOC_CONF key by key. Calling it again is harmless.
    """
    text = core.settings_text(settings)
    if "paddle" not in sys.modules:
        build = find()
        if build is None:
            raise TessallocError(_NOT_INSTALLED)
        with _attaching(build, text):
            importlib.import_module("paddle")
    elif not _has_begun or (text and _attachment and text != _attachment.settings):
        raise TessallocError(
            "it is too late to install Tessalloc or to change its settings: Paddle has been "
            "imported. Call tessalloc.paddle.install() first, or start the script with "
            "`tessalloc run` and put the settings in TESSALLOC_CONF"
        )


def import_attached(load: Callable[[ModuleType], None], module: ModuleType) -> None:
    """For the import hook: loads the package `paddle` with Tessalloc in place."""
    with contextlib.ExitStack() as stack:
        with ending_the_job():
            stack.enter_context(_attaching(find(Path(module.__file__ or "").parent)))
        load(module)


def is_in_use() -> bool:
    """Whether Paddle's GPU cache has been replaced, which happens at its first tensor."""
    return bool(_attachment and _attachment.adapter.tessalloc_paddle_is_serving())


def stats(device: int | None = None) -> dict[str, int]:
    """Tessalloc's own figures for a device, by default Paddle's current one."""
    allocator = _allocator_in_use("tessalloc.stats()")
    from tessalloc._adapters.paddle import diagnosis

    return core.stats(allocator, diagnosis.current_gpu() if device is None else device)


def explain(device: int | None = None) -> dict[str, Any]:
    """Who holds a device's memory now, by role, line and keeper."""
    _allocator_in_use("tessalloc.explain()")
    from tessalloc._adapters.paddle import diagnosis

    return diagnosis.explain(diagnosis.current_gpu() if device is None else device)


def _allocator_in_use(caller: str) -> ctypes.c_void_p:
    gpu_side.require(caller)
    _check_service()
    if _attachment is None or _obstacle:
        cause = _obstacle or refusal() or "it was imported without Tessalloc, or with device:off"
        raise TessallocError(f"Paddle's GPU tensors are not Tessalloc's: {cause}")
    return _attachment.allocator


@contextlib.contextmanager
def _attaching(build: Build | None, settings: str = "") -> Iterator[None]:
    """Goes around the import of Paddle."""
    global _has_begun, _attachment
    if gpu_side.IS_OFF:  # and Paddle's loaders have never been tried there
        core.say_what_stays_off(settings)
        _has_begun = True
    if _has_begun or build is None:
        yield
        return
    wants_gpu = build.has_cuda and core.switches(settings).device
    problem = build.layout_problem() if wants_gpu and build.is_supported else None
    if wants_gpu and build.is_supported and not problem and _attachment is None:
        _attachment = _load_adapter(build, settings)
    _has_begun = True
    try:
        yield
    except BaseException:
        _has_begun = False  # the import may be tried again
        raise
    if not build.is_supported:
        _give_up(_UNSUPPORTED.format(build.version))
        return
    from tessalloc._adapters.paddle import hooks

    hooks.begin()
    summary.print_at_exit(core.switches(settings))
    if core.switches(settings).jemalloc and malloc.is_stock():
        malloc.trim_when_idle()
        malloc.serve_function(build.library or Path(), _ALLOCATES_ON_CPU)
    if core.FIT_VARIABLE in os.environ:  # which cannot measure this job, but has to stop it
        from tessalloc._training import stopping

        stopping.stopper()
    if problem:
        _give_up(problem)
    elif _attachment:
        _begin_on_gpu(_attachment, build)


def _load_adapter(build: Build, settings: str) -> _Attachment:
    allocator = core.create(nccl.protect_captured_collectives(settings))
    core.record_if_asked(allocator)
    # See Note [Attaching to Paddle].
    adapter = libraries.load_globally(packaged("lib/libtessalloc_paddle.so"))
    adapter.tessalloc_paddle_missing_symbol.restype = ctypes.c_char_p
    adapter.tessalloc_paddle_attach(allocator, bytes(build.library or Path()))
    return _Attachment(allocator, adapter, settings)


def _begin_on_gpu(attachment: _Attachment, build: Build) -> None:
    from tessalloc._adapters.paddle import diagnosis, sharing

    if symbol := attachment.adapter.tessalloc_paddle_missing_symbol():
        _give_up(f"Paddle {build.version} does not export {symbol.decode()}")
        return
    _prefer_the_cache_that_is_replaced()
    sharing.begin(attachment.adapter)
    progress.report_to(attachment.allocator, "paddle")
    _check_service()
    atexit.register(_check_service)  # a script may set a flag later
    if _obstacle:
        return
    diagnosis.begin(attachment.allocator, attachment.adapter)
    core.library().tessalloc_watch_captures()
    if build.release >= (3, 0):
        notices.warn_once(
            f"Tessalloc has never been run with a GPU build of Paddle {build.version}, only "
            "checked against its functions. TESSALLOC_CONF=device:off keeps Paddle's own allocator"
        )


def _prefer_the_cache_that_is_replaced() -> None:
    """Unless the user has chosen. Paddle makes its allocators at the first tensor."""
    import paddle

    flags, flag = paddle.framework.core.globals(), f"FLAGS_{_REMAPPING_ALLOCATOR}"
    if flag in flags and flag not in os.environ and not is_in_use():
        flags[flag] = False


def _check_service() -> None:
    if _attachment is None or _obstacle or is_in_use():
        return
    import paddle

    flags = paddle.framework.core.globals()
    for name, value in _OTHER_ALLOCATORS:
        flag = f"FLAGS_{name}"
        if flag in flags and flags[flag] == value:
            _give_up(f"{flag} is {value}")
            return
    if paddle.framework.core.device_memory_stat_peak_value("Reserved", 0):
        _give_up(f"Paddle {paddle.__version__} did not let its cache be replaced")


def _give_up(obstacle: str) -> None:
    global _obstacle
    _obstacle = obstacle
    print(f"tessalloc: warning: {obstacle}, so Paddle keeps its own allocator", file=sys.stderr)
