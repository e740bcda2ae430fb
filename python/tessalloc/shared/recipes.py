"""Tells one `build` function from another, by its code and the values that it can reach.

Note [Recipes]
Ranks differ in values that a build never reads, such as `args.local_rank`. So between processes an
object counts only with those attributes or keys that the build's code names, or with all if it
names none. Within a process all count. Two builds that are taken for different cost a second copy.
"""

import hashlib
import os
import pickle
import secrets
import sys
import sysconfig
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from tessalloc.shared.pack import Pack

_SCALARS = (type(None), type(...), bool, int, float, complex, str, bytes)
_LONG = 1000  # a container of more is left to the pickler in C
_MOST_VALUES, _DEEPEST = 200_000, 60
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


class Recipe(NamedTuple):
    named: str
    whole: str
    opaque: "list[weakref.ref[Any]]"  # what counts by its id, which a later object could have

    def is_same_as(self, earlier: "Recipe") -> bool:
        return self.whole == earlier.whole and all(each() is not None for each in earlier.opaque)


def _hash(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _pickled(value: object) -> str | None:
    hashed = hashlib.sha256()
    pickler = pickle.Pickler(SimpleNamespace(write=hashed.update), pickle.HIGHEST_PROTOCOL)
    pickler.fast = True  # or equal values would differ by which of their parts are one object
    try:
        pickler.dump(value)
    except Exception:
        return None
    return hashed.hexdigest()


def _package(function: object) -> str:
    return str(getattr(function, "__module__", None)).partition(".")[0]


class _Digest:
    def __init__(self, package: str, names: set[str], result: str, is_whole: bool) -> None:
        """`package` is the build's own. `names` gains those of each piece of code that is met."""
        self._package, self._names, self._result, self._is_whole = package, names, result, is_whole
        self._known: dict[int, tuple[object, str]] = {}
        self._depth = 0
        self.opaque: list[weakref.ref[Any]] = []

    def of(self, value: Any) -> str:
        if type(value) in _SCALARS:
            return _pickled(value) or ""
        if id(value) not in self._known:
            if len(self._known) > _MOST_VALUES or self._depth > _DEEPEST:
                return secrets.token_hex()
            self._known[id(value)] = value, "a cycle"
            self._depth += 1
            self._known[id(value)] = value, _hash(*self._parts(value))
            self._depth -= 1
        return self._known[id(value)][1]

    def _is_users(self, module: str | None) -> bool:
        if (package := str(module).partition(".")[0]) in (self._package, "__main__", "__mp_main__"):
            return package not in sys.stdlib_module_names
        file = getattr(sys.modules.get(str(module)), "__file__", None)
        return isinstance(file, str) and not file.startswith(_LIBRARIES)

    def _members(self, space: Any, names: Iterable[str]) -> list[tuple[str, str]]:
        found = sorted(name for name in names if name in space and not name.startswith("__"))
        return [(name, self.of(space[name])) for name in found]

    def _code(self, code: CodeType) -> list[object]:
        self._names.update(code.co_names, (each for each in code.co_consts if type(each) is str))
        return [code.co_code, code.co_names, self.of(code.co_consts)]

    def _function(self, function: FunctionType) -> Iterator[object]:
        yield self.of((function.__defaults__, function.__kwdefaults__))
        for cell in function.__closure__ or ():
            try:
                yield self.of(cell.cell_contents)
            except ValueError:
                yield "unassigned"
        if self._is_users(function.__module__):
            yield self.of(function.__code__)
            yield self._members(function.__globals__, _names_in(function.__code__))
        else:
            yield function.__module__, function.__qualname__

    def _class(self, kind: type, *special: str) -> Iterator[object]:
        yield kind.__qualname__
        for each in kind.__mro__:
            if self._is_users(each.__module__):
                yield self.of([vars(each).get(name) for name in special])
                yield self._members(vars(each), self._names)

    def _parts(self, value: Any) -> Iterable[object]:
        kind = type(value)
        if kind is CodeType:
            return self._code(value)
        if kind is FunctionType:
            return self._function(value)
        if kind is MethodType:
            return self.of(value.__func__), self.of(value.__self__)
        if kind in (staticmethod, classmethod, property):
            return [self.of(value.fget if kind is property else value.__func__)]
        if issubclass(kind, ModuleType):
            is_users = self._is_users(value.__name__)
            return self._members(vars(value), self._names) if is_users else [value.__name__]
        if issubclass(kind, type):
            return self._class(value, "__init__", "__iter__", "__call__")
        if kind in (list, tuple, dict) and len(value) > _LONG and (pickled := _pickled(value)):
            return [pickled]
        if kind in (list, tuple):
            return kind.__name__, *map(self.of, tuple(value))
        if kind in (set, frozenset):
            return "set", *sorted(map(self.of, tuple(value)))
        if kind is dict:
            items = list(value.items())
            named = [each for each in items if type(each[0]) is str and each[0] in self._names]
            return "dict", *map(self.of, items if self._is_whole or not named else named)
        return self._instance(value)

    def _instance(self, value: Any) -> Iterable[object]:
        if value is os.environ:  # whose variables count by name
            return ["environ"]
        if isinstance(value, Pack):
            return [value.name != self._result and value.name]
        kind = tuple(self._class(type(value), "__call__"))
        try:
            if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
                return [self.of(value.detach().numpy())]  # its own pickle holds its address
            reduced = value.__reduce_ex__(4)
        except Exception:
            return kind, self._identity(value)
        if isinstance(reduced, str):
            return [reduced]
        parts: list[Any] = [*reduced, None]
        maker, arguments, state, *members = parts
        ingredients = [each for each in (maker, *arguments, state) if each is not type(value)]
        return kind, self.of([ingredients, *(list(each) for each in members[:2] if each)])

    def _identity(self, value: object) -> object:
        """Of what cannot be pickled, such as a lock, an open file or a generator."""
        if not self._is_whole:
            return None
        try:
            self.opaque.append(weakref.ref(value))
        except TypeError:
            return secrets.token_hex()
        return id(value)


def _names_in(code: CodeType) -> set[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


def of(build: object, result: str = "") -> Recipe:
    """`result` names the pack that it last gave, which its object may have kept."""
    package, names, count = _package(build), set[str](), -1
    while count < len(names):  # further names may lead to further code
        count = len(names)
        whole = _Digest(package, names, result, is_whole=True)
        of_whole = whole.of(build)
    variables = sorted(each for each in os.environ.items() if each[0] in names)
    named = _Digest(package, names, result, is_whole=False).of(build)
    folder = Path().stat().st_ino
    return Recipe(_hash(named, variables), _hash(of_whole, variables, folder), whole.opaque)
