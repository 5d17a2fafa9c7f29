"""Spaces, configs and classes as plain JSON, for the parts of a checkpoint that people read."""

import contextlib
import json
import math
import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollflow.core.errors import ConfigError
from rollflow.core.imports import import_object
from rollflow.core.pickling import text_digest
from rollflow.core.trust import path_of

_LONGEST = 4000


def describe_space(space: Space) -> dict[str, Any]:
    """Returns JSON data from which `space_from` makes an equal space."""
    if isinstance(space, spaces.Dict):
        pairs = sorted(space.spaces.items())
        return {"type": "Dict", "spaces": [[key, describe_space(part)] for key, part in pairs]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [describe_space(part) for part in space.spaces]}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        choices = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"type": "MultiDiscrete", **choices, "dtype": str(space.dtype)}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "shape": list(space.shape)}
    assert isinstance(space, spaces.Box)
    bounds = {"low": _bound(space.low), "high": _bound(space.high)}
    return {"type": "Box", **bounds, "shape": list(space.shape), "dtype": str(space.dtype)}


def _bound(array: np.ndarray) -> Any:
    """Describes a `Box`'s bounds, as one number if all are the same."""
    return describe_value(array.flat[0] if (array == array.flat[0]).all() else array)


def _bound_from(description: Any) -> Any:
    if isinstance(description, list):
        return list(map(_bound_from, description))
    if not isinstance(description, dict):
        return description
    is_array = description["$"] == "array"
    return _bound_from(description["v"][0]) if is_array else float(description["v"])


def space_from(description: Mapping[str, Any]) -> Space:
    """Returns the space that `describe_space` described."""
    match description["type"]:
        case "Dict":
            return spaces.Dict({key: space_from(part) for key, part in description["spaces"]})
        case "Tuple":
            return spaces.Tuple([space_from(part) for part in description["spaces"]])
        case "Discrete":
            return spaces.Discrete(description["n"], start=description["start"])
        case "MultiDiscrete":
            nvec, dtype, start = (description[key] for key in ("nvec", "dtype", "start"))
            return spaces.MultiDiscrete(nvec, dtype, start=start)
        case "MultiBinary":
            shape = description["shape"]
            return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
    shape, dtype = tuple(description["shape"]), description["dtype"]
    low, high = (np.full(shape, _bound_from(description[key]), dtype) for key in ("low", "high"))
    return spaces.Box(low, high, shape, dtype)


def import_path(value: Any) -> str | None:
    """Returns a `module:name` that imports this very class or function, or None."""
    module = sys.modules.get(getattr(value, "__module__", None) or "")
    if module is None or not callable(value):
        return None
    paths = [path_of(value)] if hasattr(value, "__qualname__") else []
    # A class made by `build_policy_class` need not have the name of its variable.
    paths += [f"{module.__name__}:{name}" for name, found in vars(module).items() if found is value]
    for path in paths:
        with contextlib.suppress(ConfigError):
            if import_object(path) is value:
                return path
    return None


def describe_value(value: Any) -> Any:
    """Returns any value as JSON data. What JSON lacks is tagged, at worst as its mere `repr`."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$": "float", "v": repr(value)}
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, list):
        return [describe_value(item) for item in value]
    if isinstance(value, set | frozenset) and all(isinstance(item, str) for item in value):
        return {"$": "set", "v": sorted(value)}
    if isinstance(value, tuple):
        return {"$": "tuple", "v": describe_value(list(value))}
    if isinstance(value, np.ndarray):
        return {"$": "array", "v": describe_value([value.tolist(), str(value.dtype)])}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and key != "$" for key in value):
            return {key: describe_value(item) for key, item in value.items()}
        return {"$": "dict", "v": describe_value([list(pair) for pair in value.items()])}
    if path := import_path(value):
        return {"$": "import", "v": path}
    if hasattr(value, "__qualname__"):  # Under Tune, a script's class is away from its module.
        return {"$": "import", "v": path_of(value)}
    return {"$": "repr", "v": re.sub(r" at 0x[0-9a-f]+", "", repr(value))}


def describe_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a config as JSON data, for people to read and to tell what has changed."""
    return {key: shortened(describe_value(value)) for key, value in config.items()}


def shortened(description: Any) -> Any:
    """Returns the description, or its hash if it is long."""
    text = json.dumps(description)
    return description if len(text) < _LONGEST else {"$": "hash", "v": text_digest(text)}
