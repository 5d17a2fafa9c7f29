"""What a user's model keeps outside its weights: plain tensors, arrays, numbers and text.

They are saved and sent as further entries of the weights, named `attribute.<kind>.<path>`.
Tensors and arrays always have an entry. Any other value has one once it has changed.
"""

import argparse
import enum
import functools
import json
import types
import zlib
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from rollflow.core import pickling
from rollflow.core.seeding import global_random_state
from rollflow.core.trust import Trust, import_limit, is_users
from rollflow.models.state import MOST_MEMBERS, ModelState, Slot, is_library_code

ATTRIBUTE = "attribute."

_DEEPEST = 6
_NUMBER = bool | int | float | np.number | np.bool_
_UNSET = object()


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
    """Reads and writes a model's attributes as entries of its weights.

    `forward` runs the model on `rows` rows. Values that it leaves behind, such as activations, are
    ignored. `is_random` says that the model's constructor drew random numbers. Then its floats and
    lists always have an entry, since each copy of the model would have other ones.
    """

    def __init__(
        self, model: Any, backend: Any, forward: Callable[[], Any], rows: int, is_random: bool
    ) -> None:
        self._model, self._to_array = model, backend.to_arrays
        self._state: ModelState = backend.state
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
            for slot in self._state.attribute_slots(model, only_users=True)
            if is_random and isinstance(self._first.get(slot.path), float | list)
        }
        self._received: set[str] = set()
        self._as_made = _checksums(self.get())

    def _classify(self, path: str, before: Any, after: Any, rows: int) -> None:
        """Notes what a forward pass that changed `before` to `after` says about an attribute."""
        if after is before or isinstance(after, _NUMBER):
            return
        if not (self._is_array(before) and self._is_array(after)):
            if self._is_array(before) or self._is_array(after) or after != before:
                self._ignored.add(path)
            return
        old, new = (self._to_array(value) for value in (before, after))
        if new.shape[:1] == (rows,) or np.array_equal(old, new, equal_nan=True):
            self._ignored.add(path)
        else:
            self.untraceable = f"the model replaces its {path} in every call"

    def _is_array(self, value: Any) -> bool:
        if isinstance(value, np.ndarray):
            return value.dtype.kind in "biuf"
        return self._state.is_plain_tensor(value)

    def _is_leaf(self, value: Any) -> bool:
        """Whether a value is stored as one entry, and not looked into."""
        is_plain = isinstance(value, _NUMBER | enum.Enum | set) or _is_json(value)
        return is_plain or self._is_array(value) or self._state.is_stateless_module(value)

    def _slots(self) -> tuple[dict[str, Slot], dict[str, Any]]:
        """Returns the slot of each value, and each container that holds some, by path."""
        slots: dict[str, Slot] = {}
        holders: dict[str, Any] = {}
        seen: set[int] = set()

        def visit(slot: Slot, depth: int) -> None:
            value = slot.holder[slot.key]
            if slot.path in self._ignored:
                return
            if self._is_leaf(value):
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

        for slot in self._state.attribute_slots(self._model):
            visit(slot, 0)
        for name, holder in _class_settings(self._model):
            if name not in slots:
                visit(Slot(name, holder, name), 0)
        return slots, holders

    def _values(self) -> dict[str, Any]:
        return {path: _own_copy(holder[key]) for path, holder, key in self._slots()[0].values()}

    def get(self) -> dict[str, np.ndarray]:
        """Returns the entries for the weights. A value that has changed once always has one."""
        values = self._values()
        for path, value in values.items():
            first = self._first.get(path, _UNSET)
            if self._is_array(value):
                # One in a new place was left there by a loss, such as a statistic.
                if first is not _UNSET:
                    self._changed.add(path)
            elif first is not value and (self._is_array(first) or first != value):
                self._changed.add(path)
        entries = self._entries({path: v for path, v in values.items() if path in self._changed})
        if gone := self._first.keys() - values.keys():
            holders = self._slots()[1]
            for parent, _, key in (path.rpartition(".") for path in sorted(gone)):
                if isinstance(holders.get(parent), dict) and key not in map(str, holders[parent]):
                    entries[f"{ATTRIBUTE}removed.{parent}.{key}"] = np.array(True)
        return entries

    def unchanged(self) -> list[str]:
        """Returns the names of the entries that are as the constructor left them."""
        return [n for n, crc in _checksums(self.get()).items() if self._as_made.get(n) == crc]

    def as_made(
        self, names: Iterable[str], weights: Mapping[str, Any], fresh: Callable[[], Any]
    ) -> list[str]:
        """Returns those of `names` for which this model's constructor overrides `weights`.

        It does so if it made another value, and not at random. `fresh` returns the attributes of a
        newly made model, which shows what is random.
        """
        given = _checksums({name: weights[name] for name in names if name in weights})
        differing = [name for name, crc in given.items() if self._as_made.get(name, crc) != crc]
        again = _checksums(fresh().peek()) if differing else {}
        return [name for name in differing if again.get(name) == self._as_made[name]]

    def peek(self) -> dict[str, np.ndarray]:
        """Returns an entry for every value but a module, whether or not it has changed."""
        values = {p: v for p, v in self._values().items() if not self._state.is_stateless_module(v)}
        kept = {p: v for p, v in values.items() if p in self._first or not self._is_array(v)}
        return self._entries(kept)

    def _entries(self, values: Mapping[str, Any]) -> dict[str, np.ndarray]:
        encoded = {path: self._encoded(value) for path, value in values.items()}
        return {f"{ATTRIBUTE}{kind}.{path}": array for path, (kind, array) in encoded.items()}

    def _encoded(self, value: Any) -> tuple[str, np.ndarray]:
        if isinstance(value, np.ndarray):
            return "array", value.copy()
        if self._is_array(value):
            return "tensor", np.array(self._to_array(value))
        if isinstance(value, _NUMBER) and np.array(value).dtype.kind in "biuf":
            return "number", np.array(value)
        if not _is_json(value):
            return "pickle", np.frombuffer(pickling.dumps(value), np.uint8).copy()
        return "json", np.frombuffer(json.dumps(value).encode(), np.uint8).copy()

    def set(
        self, weights: Mapping[str, Any], is_change: bool = True, is_whole: bool = False
    ) -> None:
        """Takes the entries among `weights`, and skips any whose place this model lacks.

        With `is_change`, they count as changed values, which `get` returns from now on.
        With `is_whole`, a value that came with earlier weights and not with these is undone.
        """
        entries = {name: w for name, w in weights.items() if str(name).startswith(ATTRIBUTE)}
        if is_whole and (absent := self._received - {name.split(".", 2)[2] for name in entries}):
            self._put_back(absent)
        if not entries:
            return
        slots, holders = self._slots()
        holders |= self._state.attribute_holders(self._model)
        for name, array in entries.items():
            kind, _, path = name.removeprefix(ATTRIBUTE).partition(".")
            parent, _, key = path.rpartition(".")
            if path in slots:
                _, holder, key = slots[path]
                old = holder[key]
            else:
                holder, old = holders.get(parent), None
                is_free = isinstance(holder, dict) and key not in holder
                if kind == "removed" or path in self._ignored or not is_free:
                    continue
            if kind == "removed":
                del holder[key]
                self._received.add(path)
                continue
            if (new := self._decoded(kind, np.asarray(array), old)) is not old or old is None:
                holder[key] = new
            self._first.setdefault(path, None)
            if is_change:
                self._changed.add(path)
                self._received |= set() if kind in ("tensor", "array") else {path}

    def _decoded(self, kind: str, array: np.ndarray, old: Any) -> Any:
        """Returns an entry's value: `old` itself if that has it or can take it, to keep traces."""
        if kind == "tensor":
            return self._state.assigned(old, array, self._model)
        if kind == "array":
            is_same = isinstance(old, np.ndarray) and np.array_equal(old, array, equal_nan=True)
            return old if is_same else array.copy()
        if kind == "pickle":
            is_same = self._encoded(old)[1].tobytes() == array.tobytes()
            trust = import_limit() or Trust()
            return old if is_same else pickling.Pickled(array.tobytes(), trust).load()
        new = array.item() if kind == "number" else json.loads(array.tobytes())
        if isinstance(old, tuple) and isinstance(new, list):
            new = tuple(new)
        return old if not self._is_array(old) and new == old else new

    def reset(self, keeping: Iterable[str]) -> None:
        """Gives each changed attribute its first value back, unless `keeping` names its entry."""
        self.get()
        kept = {name.split(".", 2)[2] for name in keeping if name.startswith(ATTRIBUTE)}
        self._put_back(self._first.keys() - kept)

    def _put_back(self, paths: Iterable[str]) -> None:
        slots, holders = self._slots()
        for path in paths:
            parent, _, key = path.rpartition(".")
            self._received.discard(path)
            if self._is_array(first := self._first.get(path)):
                continue
            if path in slots and path in self._changed:
                slots[path].holder[slots[path].key] = _own_copy(first)
            elif path not in slots and isinstance(holders.get(parent), dict):
                holders[parent].setdefault(key, _own_copy(first))


def _own_copy(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_own_copy, value))
    return set(value) if isinstance(value, set) else value


def _checksums(entries: Mapping[str, np.ndarray]) -> dict[str, int]:
    return {name: zlib.crc32(np.asarray(array).tobytes()) for name, array in entries.items()}


def _class_settings(model: Any) -> Iterator[tuple[str, Any]]:
    """Yields the names of plain class attributes, with a holder that writes to the instance."""
    classes: list[Any] = [vars(kind) for kind in type(model).__mro__ if is_users(kind)]
    holder = ChainMap(vars(model), *classes)
    for name in dict.fromkeys(name for members in classes for name in members):
        if not name.startswith("_") and isinstance(holder[name], _NUMBER | str | enum.Enum):
            yield name, holder
