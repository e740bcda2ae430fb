"""The C API of libtessalloc, through ctypes."""

import ctypes
import functools
import sys
from pathlib import Path

OK, OUT_OF_MEMORY, INVALID_ARGUMENT = 0, 1, 2


class TessallocError(RuntimeError):
    """Tessalloc cannot do what was asked. The message says what to do about it."""


class _Gauge(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in ("current", "peak", "added", "removed")]


_GAUGES = (
    "allocated_blocks",
    "allocated_bytes",
    "active_blocks",
    "active_bytes",
    "requested_bytes",
    "reserved_handles",
    "reserved_bytes",
)
_COUNTERS = (
    "driver_calls",
    "remapped_bytes",
    "unmapped_bytes",
    "stream_waits",
    "host_waits",
    "device_syncs",
    "cache_flushes",
    "ooms",
)
_TRAINING_COUNTERS = ("spills", "returned_bytes", "released_bytes", "steps", "epochs")


class Stats(ctypes.Structure):
    _fields_ = [
        *((name, _Gauge * 3) for name in _GAUGES),
        *((name, ctypes.c_int64) for name in _COUNTERS),
        ("spilled_bytes", _Gauge),
        *((name, ctypes.c_int64) for name in (*_TRAINING_COUNTERS, "verdict")),
    ]

    def figures(self) -> dict[str, int]:
        live, reserved = self.requested_bytes[0], self.reserved_bytes[0]
        return {
            "live_bytes": live.current,
            "peak_live_bytes": live.peak,
            "reserved_bytes": reserved.current,
            "peak_reserved_bytes": reserved.peak,
            "spilled_bytes": self.spilled_bytes.current,
            "spilled_peak_bytes": self.spilled_bytes.peak,
            **{name: getattr(self, name) for name in (*_COUNTERS, *_TRAINING_COUNTERS)},
        }


class Switches(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int) for name in ("device", "jemalloc", "pinned", "watchdog")),
        ("stall_seconds", ctypes.c_double),
        ("host_limit", ctypes.c_uint64),
    ]


class HostLimit(ctypes.Structure):
    _fields_ = [(name, ctypes.c_uint64) for name in ("limit", "used", "cache")]


def packaged(relative: str) -> Path:
    """A file that the build put into the package, which an editable install spreads out."""
    for root in sys.modules["tessalloc"].__path__:
        if (path := Path(root, relative)).exists():
            return path
    raise TessallocError(f"{relative} is missing from the package; install it with `pip install`")


@functools.cache
def library() -> ctypes.CDLL:
    core = ctypes.CDLL(str(packaged("lib/libtessalloc.so")))
    pointer, size, text = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p
    core.tessalloc_last_error.restype = core.tessalloc_version.restype = text
    core.tessalloc_create.argtypes = [text, pointer]
    core.tessalloc_destroy.argtypes = [pointer]
    core.tessalloc_get_stats.argtypes = [pointer, ctypes.c_int, pointer, size]
    core.tessalloc_is_ticket.argtypes = [text, size]
    core.tessalloc_check_pickle.argtypes = [text, size]
    core.tessalloc_parse_size.argtypes = [text, pointer]
    core.tessalloc_replay_watched.argtypes = [pointer, size, text, size, size, *[pointer] * 3, size]
    core.tessalloc_verdict_name.argtypes = [ctypes.c_int64]
    core.tessalloc_verdict_name.restype = text
    core.tessalloc_end_step.argtypes = [pointer, ctypes.c_double, pointer]
    core.tessalloc_end_epoch.argtypes = [pointer]
    core.tessalloc_set_phase.argtypes = [pointer, text]
    core.tessalloc_record.argtypes = [pointer, text, ctypes.c_uint64]
    core.tessalloc_read_switches.argtypes = [text, pointer, size]
    core.tessalloc_get_host_memory.argtypes = [pointer, size]
    return core


def last_error() -> str:
    message: bytes = library().tessalloc_last_error()
    return message.decode(errors="replace")


def verdict_name(verdict: int) -> str | None:
    name: bytes | None = library().tessalloc_verdict_name(verdict)
    return name.decode() if name else None


def check(status: int) -> None:
    if status != OK:
        raise (ValueError if status == INVALID_ARGUMENT else TessallocError)(last_error())


def create(settings: str) -> ctypes.c_void_p:
    """A new allocator, which has not touched the driver."""
    allocator = ctypes.c_void_p()
    check(library().tessalloc_create(settings.encode(), ctypes.byref(allocator)))
    return allocator


def stats(core: ctypes.c_void_p | int, device: int) -> dict[str, int]:
    out = Stats()
    check(library().tessalloc_get_stats(core, device, ctypes.byref(out), ctypes.sizeof(out)))
    return out.figures()


def settings_text(settings: dict[str, object]) -> str:
    """Checks `settings`, and TESSALLOC_CONF with them, and writes them as the core reads them."""
    for key, value in settings.items():
        if any(separator in f"{key}{value}" for separator in ",;\n\0"):
            raise ValueError(f"settings: {key}={value!r} must be one value, with no separator")
    text = ",".join(f"{key}:{value}" for key, value in sorted(settings.items()))
    library().tessalloc_destroy(create(text))
    return text


def switches(settings: str = "") -> Switches:
    out = Switches()
    check(
        library().tessalloc_read_switches(settings.encode(), ctypes.byref(out), ctypes.sizeof(out))
    )
    return out


def host_limits() -> list[HostLimit]:
    """The machine's memory, and then the tightest control group's if there is one."""
    out = (HostLimit * 2)()
    check(library().tessalloc_get_host_memory(out, ctypes.sizeof(out)))
    return [each for each in out if each.limit]


def parse_size(text: str) -> int:
    size = ctypes.c_size_t()
    check(library().tessalloc_parse_size(text.encode(errors="replace"), ctypes.byref(size)))
    return size.value
