"""Detects changes to the Python values that a model may read, which tracing freezes."""

import functools
import inspect
import operator
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from rollflow.models.state import MOST_MEMBERS, Slot, is_library_code

_SCALAR = bool | int | float | str | bytes | np.generic | None
_MOST_VALUES = 20_000
_MISSING = object()


class PythonValues:
    """A snapshot of the Python values that a model may read.

    They are its modules' attributes, and the class attributes, globals and closures that their
    code names. `find` returns the modules and their slots. `forward` runs the model, to show which
    attributes it only writes, such as activations.
    """

    def __init__(
        self, find: Callable[[], tuple[list[Any], list[Slot]]], forward: Callable[[], Any]
    ) -> None:
        forward()
        before = _Search(*find(), skipped=set())
        forward()
        replaced = {path for path, now in before.changes() if not isinstance(now, _SCALAR)}
        ignored = tuple(f"{path}." for path in replaced)
        changes = (path for path, _ in before.changes() if not f"{path}.".startswith(ignored))
        self._changed_by_forward = next(changes, None)
        self._found = _Search(*find(), skipped=replaced)
        self._reads = [read for _, read, _ in self._found.values]
        self._firsts = [first for _, _, first in self._found.values]

    def changed(self) -> str | None:
        """Returns the name of a value that has changed, or None."""
        # Nearly always each is the very same object, and this finds that out without a Python loop.
        if all(map(operator.is_, map(operator.call, self._reads), self._firsts)):
            return self._changed_by_forward
        return self._changed_by_forward or next((path for path, _ in self._found.changes()), None)


class _Search:
    """Finds the values. Of any object but a module, only attributes that code names count."""

    def __init__(self, modules: list[Any], slots: list[Slot], skipped: set[str]) -> None:
        self.values: list[tuple[str, Callable[[], Any], Any]] = []
        """Each value's path, a function that reads it, and what that first returned."""
        self._skipped = skipped
        self._seen = {id(module) for module in modules}
        self._names: set[str] = set()
        self._objects: list[tuple[str, Mapping[str, Any], set[str]]] = []
        self._waiting: deque[tuple[str, Any]] = deque((type(m).__name__, type(m)) for m in modules)
        for path, holder, key in slots:
            self._watch(path, functools.partial(holder.get, key, _MISSING))
        self._search()
        # An attribute that is set later may hide its class's, or a default of `getattr`.
        for module in modules:
            for name in self._names - vars(module).keys() - skipped:
                if isinstance(getattr(type(module), name, None), _SCALAR):
                    self._watch(name, functools.partial(vars(module).get, name, _MISSING))

    def _search(self) -> None:
        while self._waiting and len(self.values) < _MOST_VALUES:
            path, value = self._waiting.popleft()
            if id(value) not in self._seen:
                self._seen.add(id(value))
                self._look_into(path, value)
            if not self._waiting:
                for owner, attributes, done in self._objects:
                    for name in (self._names - done) & attributes.keys():
                        done.add(name)
                        read = functools.partial(attributes.get, name, _MISSING)
                        self._watch(f"{owner}.{name}", read)

    def _watch(self, path: str, read: Callable[[], Any]) -> None:
        if path not in self._skipped:
            self.values.append((path, read, value := read()))
            if not isinstance(value, _SCALAR):
                self._waiting.append((path, value))

    def _look_into(self, path: str, value: Any) -> None:
        if isinstance(value, np.ndarray):
            self._watch(path, value.tobytes)
        elif isinstance(value, dict | list | tuple | set | deque):
            self._watch(path, value.__len__)
            if len(value) <= MOST_MEMBERS and not isinstance(value, set):
                for key in list(value) if isinstance(value, dict) else range(len(value)):
                    self._watch(f"{path}.{key}", functools.partial(_item, value, key))
        elif isinstance(value, type):
            self._look_into_class(value)
        elif inspect.isfunction(value):
            self._look_into_function(value)
        elif parts := _parts_of_callable(value):
            self._waiting += ((path, part) for part in parts)
        elif inspect.ismodule(value) and is_library_code(value.__name__):
            return
        elif isinstance(attributes := getattr(value, "__dict__", None), dict):
            self._objects.append((path, attributes, set()))
            self._waiting.append((path, type(value)))

    def _look_into_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if not is_library_code(base.__module__):
                for name in vars(base):
                    if name == "__call__" or not name.startswith(("__", "_abc_")):
                        read = functools.partial(vars(base).get, name, _MISSING)
                        self._watch(f"{base.__name__}.{name}", read)

    def _look_into_function(self, function: types.FunctionType) -> None:
        if wrapped := getattr(function, "__wrapped__", None):
            self._waiting.append((function.__name__, wrapped))
        if is_library_code(function.__globals__.get("__name__")):
            return
        names = set(_names_in(function.__code__))
        self._names |= names
        for name in names & function.__globals__.keys():
            self._watch(name, functools.partial(function.__globals__.get, name, _MISSING))
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            self._watch(name, functools.partial(_contents, cell))

    def changes(self) -> Iterator[tuple[str, Any]]:
        """Yields the path and the present value of each value that has changed."""
        for path, read, old in self.values:
            if (now := read()) is not old and not _is_same_scalar(now, old):
                yield path, now


def _is_same_scalar(now: Any, old: Any) -> bool:
    return isinstance(now, _SCALAR) and isinstance(old, _SCALAR) and bool(now == old)


def _item(members: Any, key: Any) -> Any:
    try:
        return members[key] if not isinstance(members, dict) else members.get(key, _MISSING)
    except IndexError:
        return _MISSING


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # Its variable has no value yet.
        return _MISSING


def _names_in(code: types.CodeType) -> Iterator[str]:
    """Yields the globals and attributes that code names, and strings it may give `getattr`."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant


def _parts_of_callable(value: Any) -> list[Any]:
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    return [value.fget] if isinstance(value, property) else []
