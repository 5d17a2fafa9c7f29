"""Saving what a run has changed in users' objects, and putting just that into new ones.

When the objects are new, everything in them is listed under a path, such as `CartPoleEnv.state`.
A save holds the differences from that list. So the data that an object was made with is never in
it, and a restore changes objects in place, which keeps what they share with other code.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import queue
import time
import types
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from rollflow.core import attributes, pickling
from rollflow.core.attributes import SCALARS, Members, is_constant
from rollflow.core.pickling import Builder, Pickled
from rollflow.core.ray_runtime import is_actor
from rollflow.core.trust import Trust, Unloadable, is_users, package_of

# Up to this size, a value's first contents are kept, to undo changes made after a save.
_MOST_BYTES_KEPT = 2**20
_IMPORTED_AT = time.time()
# What has become of a member. `_CONTENTS` is for a whole value, or the state from an accessor.
_AS_MADE, _NOT_SAVED, _REPLACED, _REMOVED, _CONTENTS = range(5)
_SHARED: ContextVar[Mapping[str, Any]] = ContextVar(
    "rollflow_shared_objects", default=types.MappingProxyType({})
)


@contextlib.contextmanager
def shared_objects(by_name: Mapping[str, Any]) -> Iterator[None]:
    """Declares objects that belong to the run and to no operator. They are saved by name."""
    token = _SHARED.set({f"<{name}>": value for name, value in by_name.items()})
    try:
        yield
    finally:
        _SHARED.reset(token)


@dataclasses.dataclass(eq=False)
class _Entry:
    """An object as it was made. It has `members`, `accessors` or a `digest`, or else is external.

    One with a `digest` is a leaf, which is saved whole if it changes.
    """

    value: Any
    path: str
    root: str
    parent: _Entry | None = None
    key: Any = None
    members: Members | None = None
    accessors: attributes.Accessors | None = None
    digest: str | None = None
    first_contents: bytes | None = None
    why_unsaved: str | None = None


class _Change(NamedTuple):
    """What has become of one member of the entry at `path`, or of that entry's contents."""

    path: str
    name: str
    """The member's own path, for messages."""
    fate: int
    key: Any = None
    value: Any = None

    def not_saved(self) -> _Change:
        key = self.key if is_constant(self.key) else None
        return _Change(self.path, self.name, _NOT_SAVED, key)


class Restored(NamedTuple):
    """What `ObjectState.set` could not bring back."""

    edited: list[str]
    """The paths of data that the objects were made with, and that differs from the saved run's."""
    left_out: list[str]
    """What could not be saved or loaded, each with the reason."""


class ObjectState:
    """Gets and sets the changes that have been made to some objects since they were new.

    `roots` are the new objects, by name. Their attributes in `ignored` are neither saved nor set.
    For `environments`, data that has been edited wins over the run's changes to it. What may have
    been computed from that data, or from a part that cannot be saved, is not restored.
    """

    def __init__(
        self, roots: Mapping[str, Any], environments: bool = False, ignored: Collection[str] = ()
    ) -> None:
        self._environments, self._ignored = environments, ignored
        self._classes = {base for root in roots.values() for base in type(root).__mro__}
        self._by_id: dict[int, _Entry] = {}
        self._by_path: dict[str, _Entry] = {}
        self._leaves: list[_Entry] = []
        self._list_entries(roots)
        for leaf in self._leaves:
            self._note_contents(leaf)
        # What such a constructor has made differs every time, and says nothing about its data.
        entries = self._by_path.values()
        self._random = {e.root for e in entries if attributes.has_been_drawn_from(e.value)}

    def _list_entries(self, roots: Mapping[str, Any]) -> None:
        """Lists each object once. It goes breadth first, so that each gets its shortest path."""
        packages = {package_of(kind) for kind in self._classes} - {"builtins"}
        packages -= set() if self._environments else {"rollflow"}
        shared = _shared_names()
        waiting = deque(_Entry(root, name, name) for name, root in roots.items())
        while waiting:
            entry = waiting.popleft()
            if id(entry.value) in self._by_id:
                continue
            self._by_id[id(entry.value)] = self._by_path[entry.path] = entry
            self._classify(entry, packages)
            for key, value in (entry.members or {}).items():
                if id(value) not in shared and not is_constant(value):
                    waiting.append(_Entry(value, _path(entry, key), entry.root, entry, key))
            if entry.accessors and attributes.is_torch(entry.value, "torch.nn", "Module"):
                data = attributes.PublicData(entry.value)
                waiting.append(_Entry(data, f"{entry.path}.(data)", entry.root, entry))

    def _classify(self, entry: _Entry, packages: Collection[str]) -> None:
        value, is_root = entry.value, entry.parent is None
        if is_actor(value) and self._environments:
            entry.why_unsaved = "it is a Ray actor"
        elif self._is_event_queue(value):
            entry.members = self._members(entry)
        elif not is_root and (attributes.is_external(value) or isinstance(value, np.memmap)):
            return
        elif (self._environments or not is_root) and (pair := attributes.accessors_of(value)):
            entry.accessors = pair
        elif attributes.has_members(value, packages):
            entry.members = self._members(entry)
            self._classes.add(type(value))
        elif not is_root or attributes.can_refill(value):
            self._leaves.append(entry)
        elif type(value).__getstate__ is not object.__getstate__ and is_users(type(value)):
            entry.accessors = value.__getstate__, value.__setstate__
        elif self._environments:
            entry.why_unsaved = "its state is not in its attributes"

    def _is_event_queue(self, value: Any) -> bool:
        """An environment's queue holds its events, whereas an operator's belongs to the plan."""
        return self._environments and isinstance(value, queue.Queue)

    def _members(self, holder: _Entry) -> Members:
        members = attributes.read_members(holder.value)
        if holder.parent is not None:
            return members
        return {key: value for key, value in members.items() if key not in self._ignored}

    def _note_contents(self, leaf: _Entry) -> None:
        reference = functools.partial(self._reference_within, leaf)
        try:
            leaf.digest, size = pickling.digest(leaf.value, reference)
            if size <= _MOST_BYTES_KEPT:
                leaf.first_contents = pickling.dumps(leaf.value, reference)
        except Exception as error:
            # An operator's would be a client or a writer. An environment's may be its simulator.
            if self._environments or isinstance(leaf.value, Iterator):
                leaf.why_unsaved = f"it cannot be pickled ({error})"

    def _reference_within(self, leaf: _Entry, value: Any) -> str | None:
        """Returns the path of another entry that a leaf holds. Its classes count as in use."""
        self._classes.add(type(value))
        entry = self._by_id.get(id(value), leaf)
        return None if entry is leaf else entry.path

    def _has_changed(self, leaf: _Entry) -> bool:
        reference = functools.partial(self._reference_within, leaf)
        try:
            return leaf.digest not in (None, pickling.digest(leaf.value, reference)[0])
        except Exception:
            return True

    def can_change(self) -> bool:
        """Whether there is anything to save. There is not for functions that hold nothing."""
        return any(
            entry.parent
            or type(entry.value) is not types.FunctionType
            or len(entry.members or ()) > 1
            for entry in self._by_path.values()
        )

    def get(self) -> dict[str, Any]:
        """Returns the state for `set`.

        It has the pickled `changes`, the digests of the data that environments were `made` with,
        and the reason for each path that is `unsaved`.
        """
        changes: list[_Change] = []
        made: dict[str, str] = {}
        unsaved: dict[str, str] = {}
        # For each holder that is where it was made, the keys of the members that count as data.
        data_keys: dict[_Entry | None, Collection[Any]] = {None: [None]}
        for entry in self._by_path.values():
            is_data = self._environments and entry.key in data_keys.get(entry.parent, ())
            if entry.accessors is not None:
                changes.append(
                    _Change(entry.path, entry.path, _CONTENTS, None, entry.accessors[0]())
                )
            elif entry.members is not None:
                now = self._members(entry)
                kept = {k for k, v in entry.members.items() if k in now and _is_same(now[k], v)}
                changes += self._changes_of_members(entry, now, kept)
                if is_data:
                    data_keys[entry] = kept if entry.root in self._random else entry.members
                    made |= _digests_of_members(entry, kept)
            elif entry.why_unsaved:
                unsaved[entry.path] = entry.why_unsaved
            elif is_data and entry.digest:
                made[entry.path] = entry.digest
        by_value = set()
        for leaf in filter(self._has_changed, self._leaves):
            if attributes.can_refill(contents := leaf.value):
                contents = attributes.contents_of(leaf.value)
            by_value.add(id(contents))
            changes.append(_Change(leaf.path, leaf.path, _CONTENTS, None, contents))
        pickled = self._pickle(changes, by_value, unsaved)
        return {"changes": pickled, "made": made, "unsaved": unsaved}

    def _changes_of_members(
        self, holder: _Entry, now: Members, kept: Collection[Any]
    ) -> Iterator[_Change]:
        """Gives the steps that turn the members it was made with into those it has `now`."""
        made = holder.members or {}
        staying = [key for key in made if key in now]
        # To change their order, all are removed and then added again.
        is_reordered = staying != list(now)[: len(staying)]
        for key in made:
            if is_reordered or key not in now:
                yield _Change(holder.path, _path(holder, key), _REMOVED, key)
        for key, value in now.items():
            if is_reordered or key not in kept:
                fate = _AS_MADE if key in kept else self._fate_of_new(value)
                saved = value if fate == _REPLACED else None
                yield _Change(holder.path, _path(holder, key), fate, key, saved)

    def _fate_of_new(self, value: Any) -> int:
        if (
            not attributes.is_external(value)
            or isinstance(value, type)
            or self._is_event_queue(value)
        ):
            return _REPLACED
        return _REPLACED if id(value) in self._by_id or id(value) in _shared_names() else _NOT_SAVED

    def _pickle(
        self, changes: list[_Change], by_value: Collection[int], unsaved: dict[str, str]
    ) -> Pickled:
        """Pickles the changes. Those that cannot be pickled are added to `unsaved`.

        An entry that they hold is saved as its path, unless its id is in `by_value`.
        """
        shared = _shared_names()

        def reference(value: Any) -> str | None:
            if isinstance(value, SCALARS) or id(value) in by_value:
                return None
            name = entry.path if (entry := self._by_id.get(id(value))) else shared.get(id(value))
            if name is None and not isinstance(value, type) and attributes.is_external(value):
                raise TypeError(f"it holds a {type(value).__name__}")
            return name

        with contextlib.suppress(Exception):
            return Pickled(pickling.dumps(list(map(tuple, changes)), reference))
        for index, change in enumerate(changes):
            try:
                pickling.digest(tuple(change), reference)
            except Exception as error:
                unsaved[change.name] = f"it cannot be pickled ({error})"
                changes[index] = change.not_saved()
        return Pickled(pickling.dumps(list(map(tuple, changes)), reference))

    def trust_for(self, pickled: Pickled) -> Trust:
        """Returns what the pickle may name, given the classes that these objects use."""
        return pickled.trust.using(self._classes)

    def set(self, state: Mapping[str, Any] | None) -> Restored:
        """Makes the objects as they were at `get`, or with None as they were made.

        Raises `Untrusted` before anything is set.
        """
        state = state or {"changes": Pickled(pickling.dumps([])), "made": {}, "unsaved": {}}
        left_out = dict(state["unsaved"])
        contents, changes = self._unpickle(state["changes"], left_out)
        edited = self._edited(state["made"])
        stale = {e.path for path in edited for e in _lineage(self._by_path.get(path))}
        partial = {path.partition(".")[0] for path in left_out if self._environments}
        for leaf in self._leaves:
            if leaf.path in left_out:
                continue
            if leaf.path in contents and leaf.path not in edited:
                self._fill(leaf, contents[leaf.path])
            elif not self._has_changed(leaf):
                continue
            elif leaf.first_contents is None:
                left_out[leaf.path] = "it has changed since the save, and is too large to undo"
            else:
                self._fill(leaf, Pickled(leaf.first_contents).load(self._resolve))
        for entry in self._by_path.values():
            if entry.members is not None:
                is_whole = not edited and entry.root not in partial
                self._set_members(entry, changes[entry.path], None if is_whole else stale)
            elif entry.accessors and entry.path in contents:
                entry.accessors[1](contents[entry.path])
        return Restored(edited, [f"{path}: {reason}" for path, reason in left_out.items()])

    def _resolve(self, path: str) -> Any:
        if path in self._by_path:
            return self._by_path[path].value
        if path in _SHARED.get():
            return _SHARED.get()[path]
        raise Unloadable(f"it refers to {path}, which is gone")

    def _unpickle(
        self, pickled: Pickled, left_out: dict[str, str]
    ) -> tuple[dict[str, Any], dict[str, list[_Change]]]:
        """Returns the contents and the members' changes, by path. Adds failures to `left_out`."""
        builder = Builder(self.trust_for(pickled), self._resolve)
        contents, changes = {}, defaultdict(list)
        for recorded in pickled.recorded():
            try:
                change = _Change(*builder.build(recorded))
            except Unloadable as reason:
                change = _Change(*recorded).not_saved()
                left_out[change.name] = str(reason)
            entry = self._by_path.get(change.path)
            if entry is None:
                left_out[change.path] = "it is gone"
            elif change.fate != _NOT_SAVED and (change.fate == _CONTENTS) != (
                entry.members is None
            ):
                left_out[change.path] = "it is another kind of object now"
            elif change.fate == _CONTENTS:
                contents[change.path] = change.value
            else:
                changes[change.path].append(change)
        return contents, changes

    def _edited(self, made: Mapping[str, str]) -> list[str]:
        own = {leaf.path: leaf.digest for leaf in self._leaves}
        for entry in self._by_path.values() if made else ():
            own |= _digests_of_members(entry, entry.members or ())
        return [path for path, digest in made.items() if own.get(path, digest) != digest]

    def _fill(self, leaf: _Entry, contents: Any) -> None:
        """Gives a leaf these contents in place, or else has them take its place in its holders."""
        old = leaf.value
        is_alike = type(contents) is type(old) or hasattr(old, "detach")
        fits = getattr(old, "shape", None) == getattr(contents, "shape", None)
        if is_alike and attributes.can_refill(old) and fits:
            attributes.refill(old, contents)
            return
        for entry in self._by_path.values():
            for key in [k for k, v in (entry.members or {}).items() if v is old]:
                entry.members[key] = contents  # type: ignore[index]
        leaf.value = contents
        self._by_id[id(contents)] = self._by_id.pop(id(old))

    def _set_members(
        self, holder: _Entry, changes: list[_Change], stale: Collection[str] | None
    ) -> None:
        """`stale` has the paths that hold edited data. It is None if all can be restored."""
        made, now = holder.members or {}, attributes.read_members(holder.value)
        members = dict(made)
        for _, name, fate, key, value in changes:
            is_stale = stale is not None and (
                name in stale or _may_be_derived(value, made.get(key))
            )
            if fate == _REMOVED:
                members.pop(key, None)
            elif fate == _REPLACED and not is_stale:
                members[key] = value
            elif fate == _NOT_SAVED and key in now:
                members[key] = now[key]
            elif key in made:
                members[key] = made[key]
        if holder.parent is None:
            members |= {key: now[key] for key in self._ignored if key in now}
        if list(members) != list(now) or any(members[key] is not now[key] for key in now):
            attributes.write_members(holder.value, members)


def _shared_names() -> dict[int, str]:
    return {id(value): name for name, value in _SHARED.get().items()}


def _path(holder: _Entry, key: Any) -> str:
    if type(holder.value) is types.CellType:
        return f"{holder.path}()"
    is_attribute = not isinstance(holder.value, dict | list | tuple)
    return f"{holder.path}.{key}" if is_attribute else f"{holder.path}[{key!r}]"


def _lineage(entry: _Entry | None) -> Iterator[_Entry]:
    """Gives the entry, its holder, and so on up to its root."""
    while entry is not None:
        yield entry
        entry = entry.parent


def _is_same(now: Any, made: Any) -> bool:
    return now is made or (
        isinstance(made, str | int | float) and type(now) is type(made) and now == made
    )


def _digests_of_members(holder: _Entry, keys: Collection[Any]) -> dict[str, str]:
    """Returns digests for the members that are not leaves: constants, and functions' code."""
    members, digests = holder.members or {}, {}
    for key in keys:
        if isinstance(value := members[key], types.FunctionType):
            digests[_path(holder, key)] = pickling.code_digest(value.__code__)
        elif is_constant(value) and not _is_a_clock_reading(value):
            digests[_path(holder, key)] = pickling.text_digest(repr(value))
    return digests


def _is_a_clock_reading(value: Any) -> bool:
    return isinstance(value, float) and _IMPORTED_AT <= value <= time.time()


def _may_be_derived(value: Any, made: Any) -> bool:
    """Whether it may be a cache of the old data, or a flag that says such a cache is filled."""
    return isinstance(value, bool) or (made is None and not isinstance(value, int | float))
