"""The import hook. It acts when the program imports a module, and imports nothing itself.

`_startup/sitecustomize.py` runs this file by itself, in any Python 3. So it keeps to the syntax of
3.5, and does without the package and without `typing`, which would slow every start down.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    Action = Callable[[ModuleType], object]
    Wrapper = Callable[[Action, ModuleType], object]


class _Hook:
    """Lets the other finders find a module, and puts its wrapper around its loading."""

    def __init__(self, wrappers: "dict[str, Wrapper]") -> None:
        self._wrappers = wrappers

    def find_spec(self, name: str, path: "Any", target: "Any" = None) -> "ModuleSpec | None":
        wrapper = self._wrappers.pop(name, None)  # so that the search below passes this hook by
        if wrapper is None:
            return None
        try:
            finders = [each for each in sys.meta_path if hasattr(each, "find_spec")]
            specs = (each.find_spec(name, path, target) for each in finders)
            spec = next(filter(None, specs), None)
        finally:
            self._wrappers[name] = wrapper
        if spec and spec.origin and spec.loader and hasattr(spec.loader, "exec_module"):
            load = spec.loader.exec_module

            def load_wrapped(module: "ModuleType") -> None:
                if module.__name__ == name:
                    wrapper(load, module)
                else:  # one loader may serve many modules, as that of a zip file does
                    load(module)

            spec.loader.exec_module = load_wrapped  # type: ignore[method-assign]
        return spec


def around_import(wrappers: "dict[str, Wrapper]") -> None:
    """By the modules' names. Each is given the function that runs the module, and the module."""
    sys.meta_path.insert(0, _Hook(wrappers))


def _followed_by(action: "Action") -> "Wrapper":
    def load_and_act(load: "Action", module: "ModuleType") -> None:
        load(module)
        action(module)

    return load_and_act


def after_import(actions: "dict[str, Action]") -> None:
    """By the modules' names. The action for one that is loaded already runs now."""
    around_import({name: _followed_by(action) for name, action in actions.items()})
    for name, action in actions.items():
        if sys.modules.get(name):
            action(sys.modules[name])
