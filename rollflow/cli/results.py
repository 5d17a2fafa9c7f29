"""Result dictionaries as flat numbers and as JSON."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

RESULTS = "result.json"
PARAMS = "params.json"


def flattened(nested: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Returns a flat dictionary whose keys are joined with slashes, as Tune joins them."""
    flat = {}
    for key, value in nested.items():
        name = f"{prefix}{key}"
        flat.update(flattened(value, f"{name}/") if isinstance(value, Mapping) else {name: value})
    return flat


def numbers(result: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the numbers of a result, by flattened key."""
    return {k: v for k, v in flattened(result).items() if isinstance(v, int | float | np.number)}


def as_json_data(value: Any) -> Any:
    """Returns the value as JSON data. NaN becomes null, and what is not data its `repr`."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): as_json_data(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [as_json_data(part) for part in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if isinstance(value, str | int | float | None) else repr(value)
