"""Runs a function on a module once the program has imported it, and imports nothing itself."""

import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], object]

_actions: dict[str, list[Action]] = {}


class _Watcher:
    def find_spec(self, name: str, path: Sequence[str] | None, _target: object = None) -> Any:
        spec: Any = name in _actions and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            for action in _actions[name]:
                action(module)

        spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


def after_import(actions: dict[str, Action]) -> None:
    """By the modules' names. The action for one that is loaded already runs now."""
    if not _actions:
        sys.meta_path.insert(0, _Watcher())
    for name, action in actions.items():
        _actions.setdefault(name, []).append(action)
        if module := sys.modules.get(name):
            action(module)
