"""The core reads the frames of each CPython that is on the PATH, and of none that it misreads."""

import shutil
import sys
from pathlib import Path

import pytest

import simgpu
import tessalloc
from conftest import run
from programs import succeeded
from tessalloc._diagnosis import interpreter
from tessalloc._native.frame_offsets import BY_VERSION

SOURCE = """
    import ctypes, sys, threading
    sys.path.append(sys.argv[1])
    from tessalloc._diagnosis import interpreter, scene
    from tessalloc._native import core

    class Stream(ctypes.Structure):
        _fields_ = [("handle", ctypes.c_void_p), ("device", ctypes.c_int), ("stays", ctypes.c_int)]

    class Module:
        def __call__(self):
            return list(self.générer())

        def générer(self):
            out = ctypes.byref(ctypes.c_void_p())
            yield library.tessalloc_allocate(allocator, ctypes.c_size_t(4096), Stream(), out)

    def work():
        for _ in range(100):  # so that the interpreter specialises it
            module()

    library, allocator, module = core.library(), core.create(""), Module()
    layout = interpreter.describe(Module.__call__.__code__)
    core.check(library.tessalloc_set_interpreter(allocator, ctypes.byref(layout)))
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    (stack,) = {block.stack for block in scene.Scene(scene.Copy(allocator, 0)).blocks}
    assert stack.module == id(module)
    print(*(f"{frame.function}:{frame.line}" for frame in stack.frames if frame.file == __file__))

    def let_go(cell):
        value, unbound = Module(), None
        del unbound
        before, own = sys.getrefcount(value), locals()
        added = lambda: interpreter.variables(sys._getframe()) if cell else None
        assert added() == {"cell": cell}
        found = interpreter.variables(sys._getframe())
        assert (found["value"], found["cell"], "unbound" in found) == (value, cell, False)
        del found
        assert sys.getrefcount(value) == before + 1  # which is in `own`
        assert sorted(own) == ["before", "cell", "value"][1 - ("before" in own) :]
        return sys._getframe()

    assert interpreter.variables(let_go("text"))["cell"] == "text"  # after its call has ended
"""


@pytest.mark.parametrize("minor", [minor for _, minor in BY_VERSION])
def test_a_blocks_stack_and_module_are_read_without_the_gil(minor, script):
    python = sys.executable if minor == sys.version_info.minor else shutil.which(f"python3.{minor}")
    if not python or run(python, "-c", "import ctypes").returncode != 0:
        pytest.skip(f"python3.{minor} is not on the PATH")
    packages = Path(tessalloc.__file__).parents[1]
    said = succeeded(run(python, script(SOURCE), packages, env=simgpu.environment()))
    assert said == "générer:16 __call__:12 work:20\n"


@pytest.mark.parametrize("field", range(6))
def test_a_wrong_offset_is_noticed(field, monkeypatch):
    offsets = list(BY_VERSION[sys.version_info[:2]])
    assert interpreter.describe(None).thread_state
    offsets[field] += 8
    monkeypatch.setitem(BY_VERSION, sys.version_info[:2], tuple(offsets))
    assert interpreter.describe(None).thread_state is None
