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


def finite_numbers(result: Mapping[str, Any]) -> dict[str, float]:
    """Returns the numbers of a result that can be drawn, by flattened key."""
    return {key: float(value) for key, value in numbers(result).items() if math.isfinite(value)}


def step_of(result: Mapping[str, Any]) -> int:
    """Returns the steps sampled so far, against which a result is logged."""
    return int(result.get("timesteps_total", result["training_iteration"]))


def reached_goal(goals: Mapping[str, Any], result: Mapping[str, Any]) -> str | None:
    """Returns the key of a stop condition that this result meets, or None."""
    values = numbers(result)
    return next((k for k, goal in goals.items() if values.get(k, math.nan) >= float(goal)), None)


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
