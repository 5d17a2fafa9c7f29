"""Saving what a run has changed in users' objects, and putting just that into new ones.

When the objects are new, everything in them is listed under a path, such as `CartPoleEnv.state`.
A save holds the differences from that list. So the data that an object was made with is never in
it, and a restore changes objects in place, which keeps what they share with other code.
"""

from __future__ import annotations

import contextlib
import dataclasses
import queue
import time
import types
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from rollflow.core import attributes, pickling
from rollflow.core.attributes import SCALARS, Members
from rollflow.core.pickling import Builder, Pickled
from rollflow.core.ray_runtime import is_actor
from rollflow.core.trust import Trust, Unloadable, is_users, package_of

# Up to this size, a value's first contents are kept, to undo changes made after a save.
_MOST_BYTES_KEPT = 2**20
_IMPORTED_AT = time.time()
_AS_MADE, _AS_IT_IS, _REPLACED = range(3)
_SHARED: ContextVar[Mapping[str, Any]] = ContextVar(
    "rollflow_shared_objects", default=types.MappingProxyType({})
)


@contextlib.contextmanager
def shared_objects(by_name: Mapping[str, Any]) -> Iterator[None]:
    """Within it, these belong to the run and to no operator, and are saved by name."""
    token = _SHARED.set({f"<{name}>": value for name, value in by_name.items()})
    try:
        yield
    finally:
        _SHARED.reset(token)


@dataclasses.dataclass(eq=False)
class _Entry:
    """An object as it was made. It has `members`, `accessors` or a `digest`, or else is a link."""

    value: Any
    path: str
    root: str
    parent: _Entry | None
    key: Any
    members: Members | None = None
    accessors: attributes.Accessors | None = None
    digest: str | None = None
    first_contents: bytes | None = None
    why_unsaved: str | None = None


class Restored(NamedTuple):
    edited: list[str]
    """The paths of data that the objects were made with, and that differs from the saved run's."""
    left_out: list[str]
    """What could not be saved or loaded, each with the reason."""


class ObjectState:
    """`roots` are the new objects, by name. Attributes in `ignored` are neither saved nor set.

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
        packages = {package_of(kind) for kind in self._classes} - {"builtins"}
        packages -= set() if environments else {"rollflow"}
        shared = {id(value) for value in _SHARED.get().values()}
        waiting: deque[_Entry] = deque()
        for name, root in roots.items():
            if id(root) not in self._by_id:
                waiting.append(self._add(root, name, name, None, None))
        while waiting:
            entry = waiting.popleft()
            self._classify(entry, packages)
            for key, value in (entry.members or {}).items():
                is_known = id(value) in self._by_id or id(value) in shared
                if not is_known and not _is_constant(value):
                    waiting.append(self._add(value, _path(entry, key), entry.root, entry, key))
            if entry.accessors and attributes.is_module(entry.value):
                data = attributes.PublicData(entry.value)
                waiting.append(self._add(data, f"{entry.path}.(data)", entry.root, entry, None))
        for leaf in self._leaves:
            self._note_contents(leaf)
        # What such a constructor has made differs every time, and says nothing about its data.
        entries = self._by_path.values()
        self._random = {e.root for e in entries if attributes.has_been_drawn_from(e.value)}

    def _add(self, value: Any, path: str, root: str, parent: _Entry | None, key: Any) -> _Entry:
        entry = self._by_id[id(value)] = _Entry(value, path, root, parent, key)
        self._by_path[path] = entry
        return entry

    def _classify(self, entry: _Entry, packages: Collection[str]) -> None:
        value, is_root = entry.value, entry.parent is None
        if is_actor(value) and self._environments:
            entry.why_unsaved = "it is a Ray actor"
        elif isinstance(value, queue.Queue) and self._environments:
            entry.members = self._members(entry)
        elif not is_root and (self._is_link(value) or isinstance(value, np.memmap)):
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

    def _is_link(self, value: Any) -> bool:
        """An environment's queue holds its events, and an operator's is shared with the plan."""
        is_data = type(value) is attributes.PublicData
        return not (
            is_data or (self._environments and isinstance(value, queue.Queue))
        ) and attributes.is_link(value)

    def _members(self, holder: _Entry) -> Members:
        members = attributes.read_members(holder.value)
        if holder.parent is not None:
            return members
        return {key: value for key, value in members.items() if key not in self._ignored}

    def _note_contents(self, leaf: _Entry) -> None:
        def reference(value: Any) -> str | None:
            self._classes.add(type(value))
            return None if value is leaf.value else self._reference(value)

        try:
            leaf.digest, size = pickling.digest(leaf.value, reference)
            if size <= _MOST_BYTES_KEPT:
                leaf.first_contents = pickling.dumps(leaf.value, reference)
        except Exception as error:
            # An operator's would be a client or a writer. An environment's may be its simulator.
            if self._environments or isinstance(leaf.value, Iterator):
                leaf.why_unsaved = f"it cannot be pickled ({error})"

    def _reference(self, value: Any) -> str | None:
        entry = self._by_id.get(id(value))
        return None if entry is None else entry.path

    def _has_changed(self, leaf: _Entry) -> bool:
        def reference(value: Any) -> str | None:
            return None if value is leaf.value else self._reference(value)

        try:
            return leaf.digest not in (None, pickling.digest(leaf.value, reference)[0])
        except Exception:
            return True

    def can_change(self) -> bool:
        """False for a function that closes over nothing."""
        return any(
            entry.parent is not None or type(entry.value) is not types.FunctionType
            for entry in self._by_path.values()
        ) or any(len(entry.members or ()) > 1 for entry in self._by_path.values())

    def get(self) -> dict[str, Any]:
        """`unsaved` has the reason for each path that could not be saved."""
        changed = [leaf for leaf in self._leaves if self._has_changed(leaf)]
        records: list[tuple[str, Any]] = []
        made: dict[str, str] = {}
        unsaved: dict[str, str] = {}
        keys_in_place: dict[_Entry | None, Collection[Any]] = {None: [None]}
        for entry in self._by_path.values():
            is_in_place = entry.key in keys_in_place.get(entry.parent, ())
            if entry.accessors is not None:
                records.append((entry.path, entry.accessors[0]()))
            elif entry.members is not None:
                now = self._members(entry)
                kept = {k for k, v in entry.members.items() if k in now and _is_same(now[k], v)}
                if len(kept) < len(entry.members) or list(now) != list(entry.members):
                    records.append((entry.path, self._changes(entry, now, kept)))
                if is_in_place:
                    keys_in_place[entry] = kept if entry.root in self._random else entry.members
                    made |= _digests_of_members(entry, kept)
            elif entry.why_unsaved:
                unsaved[entry.path] = entry.why_unsaved
            elif is_in_place and entry.digest:
                made[entry.path] = entry.digest
        for leaf in changed:
            is_refilled = attributes.can_refill(leaf.value)
            records.append(
                (leaf.path, attributes.contents_of(leaf.value) if is_refilled else leaf.value)
            )
        replaced = {id(leaf.value) for leaf in changed if not attributes.can_refill(leaf.value)}
        pickled = self._pickled(records, replaced, unsaved)
        return {"changes": pickled, "made": made if self._environments else {}, "unsaved": unsaved}

    def _changes(self, holder: _Entry, now: Members, kept: Collection[Any]) -> tuple[Any, ...]:
        """`(key, what became of it, value)` for each member in order, and the keys now gone."""
        shared = {id(value) for value in _SHARED.get().values()}
        changes: list[Any] = []
        for key, value in now.items():
            is_known = id(value) in self._by_id or id(value) in shared or isinstance(value, type)
            if key in kept:
                changes.append((key, _AS_MADE, None))
            elif self._is_link(value) and not is_known:
                changes.append((key, _AS_IT_IS, None))
            else:
                changes.append((key, _REPLACED, value))
        return changes, [key for key in holder.members or () if key not in now]

    def _pickled(
        self, records: list[tuple[str, Any]], replaced: Collection[int], unsaved: dict[str, str]
    ) -> Pickled:
        """Whatever cannot be pickled is taken out, and added to `unsaved`."""
        names = {id(value): name for name, value in _SHARED.get().items()}

        def reference(value: Any) -> str | None:
            if isinstance(value, SCALARS) or id(value) in replaced:
                return None
            name = self._reference(value) or names.get(id(value))
            if name is None and not isinstance(value, type) and attributes.is_link(value):
                raise TypeError(f"it holds a {type(value).__name__}")
            return name

        def can_pickle(path: str, value: Any) -> bool:
            try:
                pickling.digest(value, reference)
            except Exception as error:
                unsaved[path] = f"it cannot be pickled ({error})"
            return path not in unsaved

        with contextlib.suppress(Exception):
            return Pickled(pickling.dumps(records, reference))
        for path, record in records:
            if (entry := self._by_path[path]).members is None:
                can_pickle(path, record)
                continue
            for index, (key, _, value) in enumerate(changes := record[0]):
                if not can_pickle(_path(entry, key), (key, value)):
                    changes[index] = key if _is_constant(key) else None, _AS_IT_IS, None
        rest = [(p, r) for p, r in records if p not in unsaved or self._by_path[p].members]
        return Pickled(pickling.dumps(rest, reference))

    def trust_for(self, pickled: Pickled) -> Trust:
        return pickled.trust.using(self._classes)

    def set(self, state: Mapping[str, Any] | None) -> Restored:
        """None stands for no changes. Raises `Untrusted` before anything is set."""
        state = state or {"changes": Pickled(pickling.dumps([])), "made": {}, "unsaved": {}}
        left_out = dict(state["unsaved"])
        records = self._built(state["changes"], left_out)
        edited = self._edited(state["made"])
        stale = {e.path for path in edited for e in _lineage(self._by_path.get(path))}
        partial = {_root_of(path) for path in left_out} if self._environments else set()
        for leaf in self._leaves:
            if leaf.path in left_out:
                continue
            if leaf.path in records and leaf.path not in edited:
                self._fill(leaf, records[leaf.path])
            elif not self._has_changed(leaf):
                continue
            elif leaf.first_contents is None:
                left_out[leaf.path] = "it has changed since the save, and is too large to undo"
            else:
                self._fill(leaf, Pickled(leaf.first_contents).load(self._resolve))
        for entry in self._by_path.values():
            if entry.members is not None:
                is_whole = not edited and entry.root not in partial
                self._set_members(entry, records.get(entry.path), None if is_whole else stale)
            elif entry.accessors and entry.path in records:
                entry.accessors[1](records[entry.path])
        return Restored(edited, [f"{path}: {reason}" for path, reason in left_out.items()])

    def _resolve(self, path: str) -> Any:
        if path in self._by_path:
            return self._by_path[path].value
        if path in _SHARED.get():
            return _SHARED.get()[path]
        raise Unloadable(f"it refers to {path}, which is gone")

    def _built(self, pickled: Pickled, left_out: dict[str, str]) -> dict[str, Any]:
        builder, records = Builder(self.trust_for(pickled), self._resolve), {}

        def build(path: str, recorded: Any) -> tuple[int, Any]:
            try:
                return _REPLACED, builder.build(recorded)
            except Unloadable as reason:
                left_out[path] = str(reason)
                return _AS_IT_IS, None

        for path, recorded in pickled.recorded():
            if (entry := self._by_path.get(path)) is None:
                build(path, recorded)  # What it names is still checked.
                left_out[path] = "it is gone"
            elif entry.members is None:
                if (built := build(path, recorded))[0] == _REPLACED:
                    records[path] = built[1]
            else:
                changes = []
                for key, fate, value in recorded[0]:
                    key = build(path, key)[1]
                    built = build(_path(entry, key), value) if fate == _REPLACED else (fate, None)
                    changes.append((key, *built))
                records[path] = changes, builder.build(recorded[1])
        return records

    def _edited(self, made: Mapping[str, str]) -> list[str]:
        own = {leaf.path: leaf.digest for leaf in self._leaves}
        for entry in self._by_path.values() if made else ():
            own |= _digests_of_members(entry, entry.members or ())
        return [path for path, digest in made.items() if own.get(path, digest) != digest]

    def _fill(self, leaf: _Entry, contents: Any) -> None:
        old = leaf.value
        is_alike = type(contents) is type(old) or hasattr(old, "detach")
        if is_alike and attributes.can_refill(old) and _shape(old) == _shape(contents):
            attributes.refill(old, contents)
            return
        for entry in self._by_path.values():
            for key in [k for k, v in (entry.members or {}).items() if v is old]:
                entry.members[key] = contents  # type: ignore[index]
        leaf.value = contents
        self._by_id[id(contents)] = self._by_id.pop(id(old))

    def _set_members(self, holder: _Entry, record: Any, stale: Collection[str] | None) -> None:
        """`stale` has the paths that hold edited data. It is None if all can be restored."""
        made, now = holder.members or {}, attributes.read_members(holder.value)
        changes, gone = record or ([], [])
        members = {}
        for key, fate, value in changes:
            is_left = stale is not None and (
                _path(holder, key) in stale or _may_be_derived(value, made.get(key))
            )
            if fate == _REPLACED and not is_left:
                members[key] = value
            elif key in (source := now if fate == _AS_IT_IS else made):
                members[key] = source[key]
        members |= {k: v for k, v in made.items() if k not in members and k not in gone}
        if holder.parent is None:
            members |= {key: now[key] for key in self._ignored if key in now}
        if list(members) != list(now) or any(members[key] is not now[key] for key in now):
            attributes.write_members(holder.value, members)


def _path(holder: _Entry, key: Any) -> str:
    if type(holder.value) is types.CellType:
        return f"{holder.path}()"
    is_attribute = not isinstance(holder.value, dict | list | tuple)
    return f"{holder.path}.{key}" if is_attribute else f"{holder.path}[{key!r}]"


def _lineage(entry: _Entry | None) -> Iterator[_Entry]:
    while entry is not None:
        yield entry
        entry = entry.parent


def _root_of(path: str) -> str:
    return path.partition(".")[0]


def _shape(value: Any) -> Any:
    return getattr(value, "shape", None)


def _is_constant(value: Any) -> bool:
    """Such an object may be shared by any code, so it has no path of its own."""
    return all(map(_is_constant, value)) if type(value) is tuple else isinstance(value, SCALARS)


def _is_same(now: Any, made: Any) -> bool:
    return now is made or (
        isinstance(made, str | int | float) and type(now) is type(made) and now == made
    )


def _digests_of_members(holder: _Entry, keys: Collection[Any]) -> dict[str, str]:
    """Of those that have no digest of their own: constants, and the code of functions."""
    members, digests = holder.members or {}, {}
    for key in keys:
        if isinstance(value := members[key], types.FunctionType):
            digests[_path(holder, key)] = pickling.code_digest(value.__code__)
        elif _is_constant(value) and not _is_a_clock_reading(value):
            digests[_path(holder, key)] = pickling.text_digest(repr(value))
    return digests


def _is_a_clock_reading(value: Any) -> bool:
    return isinstance(value, float) and _IMPORTED_AT <= value <= time.time()


def _may_be_derived(value: Any, made: Any) -> bool:
    """Whether it may be a cache of the old data, or a flag that says such a cache is filled."""
    return isinstance(value, bool) or (made is None and not isinstance(value, int | float))
