"""Saving where environments stand, and putting newly made ones back there.

Only attributes are saved, for each wrapper and environment. So a restored environment has today's
methods, and whoever holds it goes on holding the right object.
"""

import inspect
import io
import pickle
import random
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np

from rollflow.core.fingerprints import fingerprints
from rollflow.core.ray_runtime import is_actor

# Gymnasium's records of how an environment was made. They differ between its versions.
_BOOKKEEPING = {"spec", "metadata", "_cached_spec", "_saved_kwargs", "env_fns", "_np_random_seed"}
# Where a generator stands is never a setting: an unseeded one starts somewhere else each time.
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


class CannotSnapshot(Exception):
    """The message completes "... because"."""


class Snapshots:
    """Made with newly made environments, so that it can tell their settings from their state."""

    def __init__(self, envs: Sequence[Any]) -> None:
        self._envs = envs
        self._when_made = self._fingerprints()

    def _fingerprints(self) -> list[dict[str, str]]:
        layers = _layers(self._envs)
        ids = {id(layer) for layer in layers}
        return [fingerprints(layer, ids, _GENERATORS) for layer in layers]

    def take(self) -> dict[str, Any]:
        layers, file = _layers(self._envs), io.BytesIO()
        try:
            _Pickler(file, layers).dump([_state_of(layer) for layer in layers])
        except CannotSnapshot:
            raise
        except Exception as error:
            raise CannotSnapshot(f"it cannot be pickled ({error})") from error
        # A setting is whatever has not changed since the environment was made.
        settings = [
            {name: digest for name, digest in now.items() if made.get(name) == digest}
            for now, made in zip(self._fingerprints(), self._when_made, strict=False)
        ]
        classes = [type(layer).__name__ for layer in layers]
        return {"classes": classes, "settings": settings, "pickled": file.getvalue()}

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        """Refuses a snapshot that would undo an edit to the environment."""
        layers = _layers(self._envs)
        if snapshot["classes"] != [type(layer).__name__ for layer in layers]:
            raise CannotSnapshot("its class or its wrappers have changed")
        try:
            saved = _Unpickler(io.BytesIO(snapshot["pickled"]), layers).load()
        except Exception as error:
            raise CannotSnapshot(f"its saved state cannot be unpickled ({error!r})") from error
        for layer, (method, _), settings, made in zip(
            layers, saved, snapshot["settings"], self._when_made, strict=False
        ):
            if method != "vars" and not hasattr(layer, method):
                raise CannotSnapshot(f"{type(layer).__name__} no longer has {method}")
            for name in sorted(settings.keys() & made.keys() - _BOOKKEEPING):
                if settings[name] != made[name] and method != "set_state":
                    raise CannotSnapshot(f"{type(layer).__name__}.{name} is not what it was")
        for layer, (method, state) in zip(layers, saved, strict=True):
            if method == "vars":
                # Where a function is just as it was, the live one stays, with what it refers to.
                then, now = fingerprints(SimpleNamespace(**state)), fingerprints(layer)
                functions = (n for n, value in vars(layer).items() if inspect.isfunction(value))
                live = {name for name in functions if then.get(name) == now[name]}
                vars(layer).update({n: value for n, value in state.items() if n not in live})
            else:
                getattr(layer, method)(state)


def _layers(envs: Sequence[Any]) -> list[Any]:
    """Each environment, what it wraps, and the members of a vector environment."""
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


def _state_of(layer: Any) -> tuple[str, Any]:
    kind = type(layer)
    if hasattr(kind, "get_state") and hasattr(kind, "set_state"):
        return "set_state", layer.get_state()
    _refuse_if_lossy(layer)
    if kind.__reduce__ is not object.__reduce__ or (hasattr(kind, "__slots__") and kind.__slots__):
        raise CannotSnapshot(f"{kind.__name__} keeps its state outside its attributes")
    layer.__reduce_ex__(pickle.HIGHEST_PROTOCOL)  # Raises for a class written in C.
    if hasattr(kind, "__setstate__"):
        return "__setstate__", layer.__getstate__()
    # A vector environment keeps what made its members, which may be a spent generator.
    return "vars", {k: v for k, v in (layer.__getstate__() or {}).items() if k != "env_fns"}


def _refuse_if_lossy(value: Any) -> None:
    # MuJoCo's and Box2D's environments are of this kind. Old Gym has a class of the same name.
    if any(cls.__name__ == "EzPickle" for cls in type(value).__mro__):
        raise CannotSnapshot(
            f"pickling {type(value).__name__} keeps only its constructor's arguments"
        )
    if is_actor(value):
        raise CannotSnapshot("it holds a Ray actor")


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, layers: Sequence[Any]) -> None:
        super().__init__(file)
        self._numbers = {id(layer): number for number, layer in enumerate(layers)}

    def persistent_id(self, value: Any) -> int | None:
        return self._numbers.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        _refuse_if_lossy(value)
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, layers: Sequence[Any]) -> None:
        super().__init__(file)
        self._layers = layers

    def persistent_load(self, number: int) -> Any:
        return self._layers[number]
