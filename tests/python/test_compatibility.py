"""A program that was written against an earlier release keeps working."""

import functools
import importlib
import inspect
import re
import sys
from pathlib import Path

import pytest

from conftest import run
from programs import succeeded
from tessalloc._aliases import MOVED

LINES = Path(__file__).with_name("data").joinpath("released_names.txt").read_text().splitlines()
RELEASED = {module: names for module, *names in map(str.split, LINES[1:])}


@pytest.mark.parametrize("module", RELEASED)
def test_each_released_name_takes_its_arguments(module):
    imported = importlib.import_module(module)
    for entry in RELEASED[module]:
        path, *parameters = re.findall(r"[\w.]+", entry)
        found = functools.reduce(getattr, path.split("."), imported)
        if entry.endswith(")"):
            signature = inspect.signature(found)
            assert list(signature.parameters)[: len(parameters)] == parameters, entry
            signature.bind(*parameters)  # so any further one has a default


@pytest.mark.parametrize(("old", "new"), MOVED.items())
def test_an_alias_is_the_moved_module_itself(old, new):
    assert old in RELEASED
    assert importlib.import_module(old) is importlib.import_module(new)
    assert sys.modules[new].__spec__.name == new


def test_submodules_are_attributes_after_a_bare_import():
    source = f"""if True:
        import tessalloc
        print(*(type(eval(name)).__name__ for name in {list(RELEASED)}))
        assert not hasattr(tessalloc, "missing") and not hasattr(tessalloc.host, "a.b")
        from tessalloc import *
        assert SharedList("ab") == ["a", "b"] and "install" in dir(tessalloc)
    """
    assert set(succeeded(run(sys.executable, "-c", source)).split()) == {"module"}
