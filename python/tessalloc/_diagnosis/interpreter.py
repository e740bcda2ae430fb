"""Describes this CPython's frames to the core. See Note [Frames without the GIL].

No offset is trusted: each is checked against frames whose contents are known. If one is wrong, or
the version is unknown, the core reads no frames, and explanations name no lines.
"""

import ctypes
import functools
import gc
import inspect
import sys
import sysconfig
import threading
from types import CellType, CodeType, FrameType
from typing import Any

from tessalloc._native import frame_offsets
from tessalloc._native.structs import Interpreter
from tessalloc._os.addresses import holds_word
from tessalloc._support.interruptions import OwnFailures

_FUNCTIONS = {
    "holds_gil": "PyGILState_Check",
    "this_thread": "PyThread_get_thread_ident",
    "take_gil": "PyGILState_Ensure",
    "give_gil": "PyGILState_Release",
    "call": "PyObject_CallNoArgs",
    "as_double": "PyLong_AsDouble",
    "release": "Py_DecRef",
    "check_signals": "PyErr_CheckSignals",
    "error_occurred": "PyErr_Occurred",
    "fetch_error": "PyErr_Fetch",
    "restore_error": "PyErr_Restore",
    "add_pending_call": "Py_AddPendingCall",
}
# The core calls these, even if the program puts something else under their names.
_COLLECT, _COUNT_BLOCKS = gc.collect, sys.getallocatedblocks
_WORD, _TAGS = 8, 3
_DATA_IN_FRAME_OBJECT = 24  # from 3.11, where a frame object only points at the frame


def _word(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _data(frame: FrameType) -> int:
    return _word(id(frame) + _DATA_IN_FRAME_OBJECT) if sys.version_info >= (3, 11) else id(frame)


def _offset_in(code: CodeType, member: object) -> int:
    offsets = range(0, CodeType.__basicsize__, _WORD)
    return next((offset for offset in offsets if _word(id(code) + offset) == id(member)), -1)


def _offset_of_text(text: str) -> int:
    return ctypes.string_at(id(text), sys.getsizeof(text)).find(text.encode("latin-1"))


def _function(name: str) -> int | None:
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value


def _describes_callers(layout: Interpreter) -> bool:
    """Its caller's first argument must be `layout` too. A pointer is followed only once checked."""
    own, caller = sys._getframe(), sys._getframe(1)
    try:
        state = ctypes.PYFUNCTYPE(ctypes.c_size_t)(layout.thread_state)()
        # Read here, since a helper's frame would be the current one.
        current = ctypes.c_size_t.from_address(state + layout.frame_in_state).value
        if layout.frame_in_cframe >= 0:
            if not holds_word(current + layout.frame_in_cframe):
                return False
            current = ctypes.c_size_t.from_address(current + layout.frame_in_cframe).value
        if current != _data(own):
            return False
        frame, code = _data(caller), id(caller.f_code)
        at = frame + layout.instruction_in_frame
        if layout.instructions_in_code:
            offset = _word(at) - code - layout.instructions_in_code
        else:
            offset = 2 * ctypes.c_int.from_address(at).value
        return bool(
            _word(current + layout.previous_in_frame) == frame
            and _word(frame + layout.code_in_frame) & ~_TAGS == code
            and _word(frame + layout.locals_in_frame) & ~_TAGS == id(layout)
            and offset == caller.f_lasti
        )
    finally:
        del own, caller  # a frame that holds itself would be a cycle


def _fill(layout: Interpreter, offsets: tuple[int, ...]) -> bool:
    for name, offset in zip(frame_offsets.FrameOffsets._fields, offsets, strict=True):
        setattr(layout, name, offset)
    code = _fill.__code__
    layout.thread_state = _function("PyGILState_GetThisThreadState")
    layout.line_of, layout.code_type = _function("PyCode_Addr2Line"), id(CodeType)
    layout.instructions_in_code = CodeType.__basicsize__ if sys.version_info >= (3, 11) else 0
    layout.file_in_code = _offset_in(code, code.co_filename)
    layout.name_in_code = _offset_in(code, code.co_name)
    layout.text_in_ascii = _offset_of_text("plain letters")
    layout.text_in_compact = _offset_of_text("lettres accentu\xe9es")
    found = (layout.file_in_code, layout.name_in_code, layout.text_in_ascii, layout.text_in_compact)
    return min(found) > 0 and _describes_callers(layout)


def describe(module_call: CodeType | None) -> Interpreter:
    """`module_call` is the method that runs a module. `thread_state` is None if no frame can be
    read."""
    layout = Interpreter(
        module_call=id(module_call),
        collect=id(_COLLECT),
        count_blocks=id(_COUNT_BLOCKS),
        main_thread=threading.main_thread().ident,
        **{field: _function(name) for field, name in _FUNCTIONS.items()},
    )
    offsets = frame_offsets.BY_VERSION.get(sys.version_info[:2])
    is_usual = (
        sys.implementation.name == "cpython"
        and object.__basicsize__ == 2 * _WORD
        and not sysconfig.get_config_var("Py_GIL_DISABLED")
    )
    if not (offsets and is_usual and _fill(layout, offsets)):
        layout.thread_state = None
    return layout


@functools.cache
def _first_slot() -> int | None:
    layout = describe(None)
    return layout.locals_in_frame // _WORD if layout.thread_state else None


def variables(frame: FrameType) -> dict[str, object]:
    """A function's. Before Python 3.13, `f_locals` writes a copy of them into the frame, which
    keeps them alive and which a debugger writes back. So the frame's slots are read instead."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    if sys.version_info >= (3, 13):
        return dict(frame.f_locals.items())
    if (first := _first_slot()) is None:
        return {}
    cells, pointer = (*code.co_cellvars, *code.co_freevars), ctypes.POINTER(ctypes.py_object)
    names = [*code.co_varnames, *cells]
    if sys.version_info >= (3, 11):
        # This pointer is the frame object's own, so it follows slots that move as the call ends.
        slots: Any = pointer.from_address(id(frame) + _DATA_IN_FRAME_OBJECT)
        names = [*dict.fromkeys((*code.co_varnames, *code.co_cellvars)), *code.co_freevars]
    else:
        slots = ctypes.cast(id(frame), pointer)
    found = {}
    for index, name in enumerate(names, first):
        with OwnFailures(ValueError):  # it is not bound
            value = slots[index]
            found[name] = (
                value.cell_contents if name in cells and type(value) is CellType else value
            )
    return found
