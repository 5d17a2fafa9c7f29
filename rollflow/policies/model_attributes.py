"""What a user's model keeps outside its weights: plain tensors, arrays, numbers and text.

They are saved and sent as further entries of the weights, named `attribute.<kind>.<path>`.
Tensors and arrays always have an entry. A number or a text has one once it has changed.
"""

import argparse
import copy
import functools
import json
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rollflow.core.seeding import global_random_state

ATTRIBUTE = "attribute."
MOST_MEMBERS = 1000
"""A larger list or dictionary is taken for constant data, and not looked into."""

_DEEPEST = 6
_LIBRARIES = {"gym", "gymnasium", "keras", "numpy", "ray", "rollflow", "tensorflow", "torch"}
_NUMBER = bool | int | float | np.number | np.bool_
_UNSET = object()


class Slot(NamedTuple):
    """Where a value is kept: it is `holder[key]`."""

    path: str
    holder: Any
    key: Any


def is_library_code(module_name: str | None) -> bool:
    package = (module_name or "builtins").partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names


@functools.cache
def _is_record(kind: type) -> bool:
    """Whether it is a user's helper class, rather than a link to the rest of the program."""
    if kind in (types.SimpleNamespace, argparse.Namespace):
        return True
    bases = [base for base in kind.__mro__ if base.__module__ not in ("builtins", "abc", "typing")]
    return bool(bases) and not any(is_library_code(base.__module__) for base in bases)


def _is_json(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return len(value) <= MOST_MEMBERS and all(map(_is_json, value))
    return isinstance(value, bool | int | float | str | None)


def generators_moved(before: tuple[Any, Any]) -> tuple[bool, bool]:
    """Whether Python's and NumPy's global generators have been drawn from since `before`."""
    python, numpy = global_random_state()
    return python != before[0], not all(map(np.array_equal, numpy, before[1]))


class ModelAttributes:
    """`forward` runs the model on `rows` rows. What it merely leaves behind is not state.

    With `is_random`, the model's constructor drew random numbers, which each copy would not share.
    """

    def __init__(
        self, model: Any, backend: Any, forward: Callable[[], Any], rows: int, is_random: bool
    ) -> None:
        self._model, self._backend = model, backend
        self._ignored: set[str] = set()
        self.untraceable: str | None = None
        """Why a trace of the model would differ from the model, if it would."""
        self._first = self._values()
        generators = global_random_state()
        forward()
        if any(generators_moved(generators)):
            self.untraceable = "the model draws from random or np.random"
        for path, value in self._values().items():
            self._classify(path, self._first.get(path, _UNSET), value, rows)
        self._first = self._values()
        self._changed = {
            slot.path
            for slot in backend.attribute_slots(model, only_users=True)
            if is_random and isinstance(self._first.get(slot.path), float | list)
        }

    def _classify(self, path: str, before: Any, after: Any, rows: int) -> None:
        if after is before or isinstance(after, _NUMBER):
            return
        if not (self._is_array(before) and self._is_array(after)):
            if self._is_array(before) or self._is_array(after) or after != before:
                self._ignored.add(path)
            return
        old, new = (self._backend.to_arrays(value) for value in (before, after))
        if new.shape[:1] == (rows,) or np.array_equal(old, new, equal_nan=True):
            self._ignored.add(path)
        else:
            self.untraceable = f"the model replaces its {path} in every call"

    def _is_array(self, value: Any) -> bool:
        if isinstance(value, np.ndarray):
            return value.dtype.kind in "biuf"
        return self._backend.is_plain_tensor(value)

    def _slots(self) -> tuple[dict[str, Slot], dict[str, Any]]:
        """The slot of each value, and each dictionary that holds some, by path."""
        slots: dict[str, Slot] = {}
        holders: dict[str, Any] = {}
        seen: set[int] = set()

        def visit(slot: Slot, depth: int) -> None:
            value = slot.holder[slot.key]
            if slot.path in self._ignored:
                return
            if isinstance(value, _NUMBER) or _is_json(value) or self._is_array(value):
                slots[slot.path] = slot
                return
            kind: type = type(value)
            members = value
            if not isinstance(value, dict | list | tuple) and _is_record(kind):
                members = getattr(value, "__dict__", None)
            if not isinstance(members, dict | list | tuple) or id(members) in seen:
                return
            seen.add(id(members))
            if depth < _DEEPEST and len(members) <= MOST_MEMBERS:
                holders[slot.path] = members
                for key in list(members) if isinstance(members, dict) else range(len(members)):
                    visit(Slot(f"{slot.path}.{key}", members, key), depth + 1)

        for slot in self._backend.attribute_slots(self._model):
            visit(slot, 0)
        return slots, holders

    def _values(self) -> dict[str, Any]:
        values = {path: slot.holder[slot.key] for path, slot in self._slots()[0].items()}
        return {p: _own_list(v) if isinstance(v, list) else v for p, v in values.items()}

    def get(self) -> dict[str, np.ndarray]:
        """The entries for the weights. A value that has changed once always has one."""
        values = self._values()
        for path, value in values.items():
            first = self._first.get(path, _UNSET)
            if self._is_array(value):
                # One in a new place was left there by a loss, such as a statistic.
                if first is not _UNSET:
                    self._changed.add(path)
            elif first is not value and (self._is_array(first) or first != value):
                self._changed.add(path)
        return self._entries({path: v for path, v in values.items() if path in self._changed})

    def peek(self) -> dict[str, np.ndarray]:
        """An entry for every value, whether or not it has changed."""
        values = self._values().items()
        return self._entries({p: v for p, v in values if p in self._first or not self._is_array(v)})

    def _entries(self, values: Mapping[str, Any]) -> dict[str, np.ndarray]:
        encoded = {path: self._encoded(value) for path, value in values.items()}
        return {f"{ATTRIBUTE}{kind}.{path}": array for path, (kind, array) in encoded.items()}

    def _encoded(self, value: Any) -> tuple[str, np.ndarray]:
        if isinstance(value, np.ndarray):
            return "array", value.copy()
        if self._is_array(value):
            return "tensor", np.array(self._backend.to_arrays(value))
        if isinstance(value, _NUMBER) and np.array(value).dtype.kind in "biuf":
            return "number", np.array(value)
        return "json", np.frombuffer(json.dumps(value).encode(), np.uint8).copy()

    def set(self, weights: Mapping[str, Any], is_change: bool = True) -> None:
        """Takes the entries among `weights`. One whose place this model lacks is left out."""
        entries = {name: w for name, w in weights.items() if str(name).startswith(ATTRIBUTE)}
        if not entries:
            return
        slots, holders = self._slots()
        holders |= self._backend.attribute_holders(self._model)
        for name, array in entries.items():
            kind, _, path = name.removeprefix(ATTRIBUTE).partition(".")
            parent, _, key = path.rpartition(".")
            if path in slots:
                _, holder, key = slots[path]
                old = holder[key]
            elif isinstance(holders.get(parent), dict) and path not in self._ignored:
                holder, old = holders[parent], None
                if key in holder:  # It is no plain value here.
                    continue
            else:
                continue
            if (new := self._decoded(kind, np.asarray(array), old)) is not old or old is None:
                holder[key] = new
            self._first.setdefault(path, None)
            if is_change:
                self._changed.add(path)

    def _decoded(self, kind: str, array: np.ndarray, old: Any) -> Any:
        """`old` itself if it has the value, or can take it in place, so that traces stay right."""
        if kind == "tensor":
            return self._backend.assigned(old, array, self._model)
        if kind == "array":
            is_same = isinstance(old, np.ndarray) and np.array_equal(old, array, equal_nan=True)
            return old if is_same else array.copy()
        new = array.item() if kind == "number" else json.loads(array.tobytes())
        if isinstance(old, tuple) and isinstance(new, list):
            new = tuple(new)
        return old if not self._is_array(old) and new == old else new

    def reset(self, keeping: Iterable[str]) -> None:
        """Each value that has changed, and has no entry in `keeping`, gets its first one back."""
        self.get()
        kept = {name.split(".", 2)[2] for name in keeping if name.startswith(ATTRIBUTE)}
        slots = self._slots()[0]
        for path in (self._changed - kept) & self._first.keys() & slots.keys():
            if not self._is_array(first := self._first[path]):
                slots[path].holder[slots[path].key] = copy.deepcopy(first)


def _own_list(values: list[Any]) -> list[Any]:
    return [_own_list(value) if isinstance(value, list) else value for value in values]
