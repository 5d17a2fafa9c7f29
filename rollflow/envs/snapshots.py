"""Saving where environments stand, and putting newly made ones back there.

Only attributes are saved, for each wrapper and environment. So a restored environment runs today's
code, and whoever holds it goes on holding the right object.
"""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import cloudpickle

from rollflow.core.ray_runtime import is_actor


class CannotSnapshot(Exception):
    """The message completes "... because"."""


def take_snapshot(envs: Sequence[Any]) -> bytes:
    layers, file = _layers(envs), io.BytesIO()
    try:
        _Pickler(file, layers).dump([(type(layer).__name__, _state_of(layer)) for layer in layers])
    except CannotSnapshot:
        raise
    except Exception as error:
        raise CannotSnapshot(f"it cannot be pickled ({error})") from error
    return file.getvalue()


def restore_snapshot(envs: Sequence[Any], snapshot: bytes) -> None:
    layers = _layers(envs)
    try:
        saved = _Unpickler(io.BytesIO(snapshot), layers).load()
    except Exception as error:
        raise CannotSnapshot(f"its saved state cannot be unpickled ({error!r})") from error
    if [name for name, _ in saved] != [type(layer).__name__ for layer in layers]:
        raise CannotSnapshot("its class or its wrappers have changed")
    for layer, (_, (method, state)) in zip(layers, saved, strict=True):
        if method == "vars":
            vars(layer).update(state)
        elif hasattr(layer, method):
            getattr(layer, method)(state)
        else:
            raise CannotSnapshot(f"{type(layer).__name__} no longer has {method}")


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
            waiting.append(vars(layer).get("env"))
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
