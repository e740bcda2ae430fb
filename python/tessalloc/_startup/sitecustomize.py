"""Installs Tessalloc as torch or Paddle is imported. `tessalloc run` puts it on PYTHONPATH.

Until then it imports nothing, except in a spawned worker, so that helper processes stay light and
a script can still set CUDA_VISIBLE_DEVICES first. Any Python 3 below the job reads this file.
"""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_HERE = os.path.dirname(__file__)  # noqa: PTH120 (pathlib would slow every start down)
_IS_TOO_OLD = sys.hexversion < 0x030A0000


def _execute(spec: "ModuleSpec | None") -> None:
    if spec is not None and spec.loader is not None:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _import_tessalloc() -> ModuleType:
    if importlib.util.find_spec("tessalloc") is None:  # a child in another environment
        _execute(PathFinder.find_spec("tessalloc", [_HERE + "/../.."]))
    return importlib.import_module("tessalloc")


def _say_too_old() -> None:
    if os.environ.get("TESSALLOC_TOO_OLD") != sys.executable:  # which its workers inherit
        os.environ["TESSALLOC_TOO_OLD"] = sys.executable
        why = "Tessalloc needs Python 3.10 or later, so it is off in " + sys.executable
        print("tessalloc: warning: " + why, file=sys.stderr)


def _load_and_install(load: "Callable[[ModuleType], object]", module: ModuleType) -> None:
    if _IS_TOO_OLD:
        load(module)
        _say_too_old()
    elif module.__name__ == "paddle":
        _import_tessalloc().paddle.import_attached(load, module)
    else:
        load(module)
        _import_tessalloc().torch.install_at_import()


_imports = ModuleType("tessalloc_imports")  # by its file, since its own name loads the package
SourceFileLoader(_imports.__name__, _HERE + "/../_support/imports.py").exec_module(_imports)
_imports.around_import({"torch": _load_and_install, "paddle": _load_and_install})
sys.path[:] = [path for path in sys.path if path != _HERE]
_execute(PathFinder.find_spec("sitecustomize"))  # the one that this file hides
# A spawned worker may hang or die before it has imported a framework, so it reports from its start.
if "TESSALLOC_WATCHDOG" in os.environ and "--multiprocessing-fork" in getattr(sys, "orig_argv", ()):
    _import_tessalloc()
