"""Turns the computing mode on as torch is imported. `simgpu.environment` puts it on PYTHONPATH."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType


class _TorchWatcher:
    searching = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != "torch" or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None:
            load = spec.loader.exec_module

            def load_and_compute(module: ModuleType) -> None:
                load(module)
                importlib.import_module("simgpu.computing.operators").install()

            spec.loader.exec_module = load_and_compute
        return spec


sys.meta_path.insert(0, _TorchWatcher())
sys.path[:] = [path for path in sys.path if Path(path) != Path(__file__).parent]
if hidden := PathFinder.find_spec("sitecustomize"):
    hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
