"""Installs Tessalloc as torch or Paddle is imported. `tessalloc run` puts it on PYTHONPATH.

Until then it imports nothing, except in a spawned worker, so that helper processes stay light and
a script can still set CUDA_VISIBLE_DEVICES first. Any Python 3 below the job reads this file.
"""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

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


def _install() -> None:
    tessalloc = _import_tessalloc()
    try:
        tessalloc.torch.install_at_import()
    except (tessalloc.TessallocError, ValueError) as error:
        # Not an Exception: `try: import torch` must not let the job run on without Tessalloc.
        raise SystemExit("tessalloc: error: " + str(error)) from None


def _say_too_old() -> None:
    if os.environ.get("TESSALLOC_TOO_OLD") != sys.executable:  # which its workers inherit
        os.environ["TESSALLOC_TOO_OLD"] = sys.executable
        why = "Tessalloc needs Python 3.10 or later, so it is off in " + sys.executable
        print("tessalloc: warning: " + why, file=sys.stderr)


class _FrameworkWatcher:
    """Lets the other finders find a framework, and adds the installation to its loading."""

    def __init__(self) -> None:
        self._searching = False

    def find_spec(
        self, name: str, _path: object = None, _target: object = None
    ) -> "ModuleSpec | None":
        if name not in ("torch", "paddle") or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None and spec.origin is not None:
            load = spec.loader.exec_module

            def load_and_install(module: ModuleType) -> None:
                if _IS_TOO_OLD:
                    load(module)
                    _say_too_old()
                elif name == "paddle":
                    _import_tessalloc().paddle.import_attached(load, module)
                else:
                    load(module)
                    _install()

            spec.loader.exec_module = load_and_install  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, _FrameworkWatcher())
sys.path[:] = [path for path in sys.path if path != _HERE]
_execute(PathFinder.find_spec("sitecustomize"))  # the one that this file hides
# A spawned worker may hang or die before it has imported a framework, so it reports from its start.
if "TESSALLOC_WATCHDOG" in os.environ and "--multiprocessing-fork" in getattr(sys, "orig_argv", ()):
    _import_tessalloc()
