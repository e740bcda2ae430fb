"""Joins the core to this Python, and completes the core's error and its warning of growth."""

import atexit
import ctypes
import functools
import sys
from collections.abc import Callable
from types import CodeType
from typing import TYPE_CHECKING

from tessalloc._diagnosis import interpreter, refusals
from tessalloc._diagnosis.effort import without_collections
from tessalloc._diagnosis.scene import Copy
from tessalloc._native import core
from tessalloc._os import processes
from tessalloc._support import notices
from tessalloc._support.interruptions import is_own

if TYPE_CHECKING:
    from tessalloc._diagnosis.detective import Census, Detective


class Attachment:
    def __init__(
        self,
        allocator: ctypes.c_void_p,
        framework: str,
        module_call: CodeType | None,
        census: "Callable[[], Census]",
    ) -> None:
        self.allocator, self._framework, self._census = allocator, framework, census
        self.layout = interpreter.describe(module_call)  # which the core reads for good
        # A request of Paddle's is made under its locks, which a tensor's finaliser would take.
        self.layout.collects_in_requests = framework == "torch"
        core.check(core.library().tessalloc_set_interpreter(allocator, ctypes.byref(self.layout)))
        _attachments[framework] = self  # an earlier one's allocator has been replaced
        if not self.layout.thread_state:
            notices.say_once(
                "this Python's frames cannot be read, so explanations will name no lines"
            )

    @functools.cached_property
    def detective(self) -> "Detective":
        from tessalloc._diagnosis.detective import Detective  # most jobs never need these

        return Detective(self.allocator, self._census(), self._framework == "torch")

    def explained(
        self,
        text: str,
        copy: Copy,
        error: BaseException | None,
        handled: BaseException | None,
        is_fatal: bool,
    ) -> str:
        try:
            with without_collections():
                return self.detective.rewrite_error(text, copy, error, handled, is_fatal)
        except Exception as failure:  # the error matters more than its details
            if not is_own(failure):
                raise
            text = refusals.rewritten(text, copy.figures)
            return f"{text}\nWho holds the memory could not be found: {failure!r}"

    def warn_of_growth(self) -> None:
        library, device = core.library(), ctypes.c_int()
        if not (words := library.tessalloc_take_warning(self.allocator, ctypes.byref(device))):
            return
        plain, text = words.decode(errors="replace"), None
        try:
            with without_collections():
                text = self.detective.complete_warning(device.value, plain)
        except Exception as failure:  # the warning matters more than its details
            if not is_own(failure):
                raise
            text = f"{plain} Who holds the memory could not be found: {failure!r}"
        finally:
            if text is None:
                library.tessalloc_withdraw_warning(self.allocator, device)
            else:
                processes.write_to_stderr(f"tessalloc: warning: GPU {device.value}: {text}\n")


_attachments: dict[str, Attachment] = {}


@atexit.register
def _stop() -> None:
    """A daemon thread may still allocate while the interpreter frees its frames."""
    has_failed = "last_value" in vars(sys) and "ps1" not in vars(sys)
    for allocator in (each.allocator for each in _attachments.values()):
        core.library().tessalloc_set_interpreter(allocator, None)
        for device in range(core.MOST_DEVICES):  # it fails in the child of a fork, as it should
            core.library().tessalloc_remark(allocator, device, b"failed" if has_failed else b"exit")
