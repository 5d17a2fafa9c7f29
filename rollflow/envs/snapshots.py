"""Saving what a run has changed in its environments, and putting that into new ones."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollflow.core import attributes, pickling
from rollflow.core.object_state import ObjectState
from rollflow.core.pickling import Builder
from rollflow.core.trust import Unloadable, Untrusted

# Gymnasium's records of how an environment was made. They differ between its versions.
_BOOKKEEPING = {"spec", "metadata", "_cached_spec", "_saved_kwargs", "env_fns", "_np_random_seed"}
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


class CannotResume(Exception):
    """Raised when the episodes under way cannot go on. The message completes "... because"."""


class Snapshots:
    """Saves and restores the state of environments and their wrappers.

    Make it while they are new, so that it can tell their fixed data from their state.
    """

    def __init__(self, envs: Sequence[Any]) -> None:
        self._layers = _layers(envs)
        self._classes = [type(layer).__name__ for layer in self._layers]
        names = (f"{name}#{number}" for number, name in enumerate(self._classes, 1))
        self._state = ObjectState(dict(zip(names, self._layers, strict=True)), True, _BOOKKEEPING)

    def take(self) -> dict[str, Any]:
        return {"classes": self._classes, **self._state.get()}

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        """Restores all that it can before it raises `CannotResume`."""
        if snapshot["classes"] != self._classes:
            raise CannotResume("their number, their class or their wrappers have changed")
        try:
            if "pickled" in snapshot:
                return self._restore_format_1(snapshot)
            edited, left_out = self._state.set(snapshot)
        except Unloadable as reason:
            raise CannotResume(str(reason)) from reason
        if left_out:
            raise CannotResume(f"part of them was not restored. {left_out[0]}")
        if edited:
            raise CannotResume(f"{edited[0]} is not what it was")
        return None

    def _restore_format_1(self, snapshot: Mapping[str, Any]) -> None:
        """Restores a snapshot that holds every attribute, and names the unchanged in `settings`."""
        pickled = snapshot["pickled"]
        builder = Builder(self._state.trust_for(pickled), self._layers.__getitem__)
        numbers = {id(layer): number for number, layer in enumerate(self._layers)}
        updates, edited = [], []
        saved = zip(self._layers, pickled.recorded(), snapshot["settings"], strict=True)
        for layer, (method, state), settings in saved:
            if method != "vars":
                if method not in ("set_state", "__setstate__") or not hasattr(layer, method):
                    raise Unloadable(f"{type(layer).__name__} no longer has {method}")
                updates.append((getattr(layer, method), builder.build(state)))
                continue
            unchanged = settings.keys() | _BOOKKEEPING
            changed = {n: builder.build(v) for n, v in state.items() if n not in unchanged}
            for name in settings.keys() & state.keys() & vars(layer).keys() - _BOOKKEEPING:
                live = vars(layer)[name]
                try:
                    value = builder.build(state[name])
                except (Unloadable, Untrusted):  # The new environment's is all that is needed.
                    continue
                digest, has_generator = _without_generators(value, numbers)
                if digest != _without_generators(live, numbers)[0] and not attributes.is_external(
                    live
                ):
                    edited.append(f"{type(layer).__name__}.{name}")
                elif has_generator:  # Its state was not counted as a change.
                    changed[name] = value
            updates.append((vars(layer).update, changed))
        for update, state in updates:
            update(state)
        if edited:
            raise CannotResume(f"{edited[0]} is not what it was")


def _without_generators(value: Any, layers: Mapping[int, int]) -> tuple[str, bool]:
    """Returns a digest that ignores random generators' states, and whether there are any."""
    generators = []

    def reference(part: Any) -> Any:
        if isinstance(part, _GENERATORS):
            generators.append(part)
            return "generator"
        # Equal texts and dtypes may be one object or several, which a pickle would show.
        is_flat = isinstance(part, tuple) and all(isinstance(x, attributes.SCALARS) for x in part)
        return repr(part) if is_flat or isinstance(part, str | np.dtype) else layers.get(id(part))

    return pickling.digest(value, reference)[0], bool(generators)


def why_not_exact(snapshot: Mapping[str, Any]) -> str | None:
    """Returns why this snapshot's episodes will not go on when it is restored, or None."""
    return next((f"{path}: {why}" for path, why in snapshot.get("unsaved", {}).items()), None)


def _layers(envs: Sequence[Any]) -> list[Any]:
    """Returns each environment, what it wraps, and the members of a vector environment."""
    found: dict[int, Any] = {}
    waiting = list(reversed(envs))
    while waiting:
        layer = waiting.pop()
        if hasattr(layer, "step") and hasattr(layer, "__dict__") and id(layer) not in found:
            found[id(layer)] = layer
            members = vars(layer).get("envs")
            waiting += reversed(members) if isinstance(members, list) else ()
            waiting += [vars(layer).get(name) for name in ("aec_env", "env")]
    return list(found.values())
