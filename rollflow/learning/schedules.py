"""Settings that change as steps are sampled."""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, BeforeValidator, create_model

from rollflow.core.errors import ConfigError, suggest
from rollflow.core.settings import CountOrZero, NonNegative, Section


def _shaped_like_points(points: Any) -> Any:
    if not (
        isinstance(points, list | tuple)
        and points
        and all(isinstance(point, list | tuple) and len(point) == 2 for point in points)
    ):
        raise ValueError("should be a list of [timestep, value] pairs, like [[0, 1e-3], [1e6, 0]]")
    return points


def _in_time_order(points: list[list[float]]) -> list[list[float]]:
    if any(later[0] <= earlier[0] for earlier, later in itertools.pairwise(points)):
        raise ValueError("should have timesteps that increase")
    return points


_Points = Annotated[
    list[list[NonNegative]], BeforeValidator(_shaped_like_points), AfterValidator(_in_time_order)
]
# What each type needs, and what else it takes.
_KEYS = {
    "constant": ((), ()),
    "piecewise": (("points",), ()),
    "linear": (("total_steps",), ("final",)),
    "cosine": (("total_steps",), ("final",)),
    "inverse_sqrt": (("warmup_steps",), ()),
}


class _Curve(Section):
    type: Literal["constant", "piecewise", "linear", "cosine", "inverse_sqrt"]
    warmup_steps: CountOrZero = 0
    total_steps: CountOrZero = 0
    final: NonNegative = 0
    points: _Points | None = None


def _checked(schedule: Any) -> Any:
    is_curve = isinstance(schedule, Mapping)
    given = schedule if is_curve else {"type": "piecewise", "points": _shaped_like_points(schedule)}
    if (kind := given.get("type")) not in list(_KEYS):
        raise ValueError(f"should have a known 'type'. {suggest(kind, _KEYS)[:-1]}")
    needed, optional = _KEYS[kind]
    for key in given.keys() - (known := {"type", "warmup_steps", *needed, *optional}):
        raise ValueError(f"has no use for {key!r}. {suggest(key, sorted(known))[:-1]}")
    try:
        curve = _Curve.read(given)
    except ConfigError as error:
        key, _, reason = str(error).removeprefix("Config key ").partition(" ")
        reason = reason.partition(": it ")[2].rstrip(".")
        raise ValueError(f"has a {key} that {reason}" if is_curve else reason) from None
    for key in needed:
        if not curve[key]:
            raise ValueError(f"needs {key!r}")
    if "total_steps" in needed and curve["total_steps"] <= curve["warmup_steps"]:
        raise ValueError("should have more 'total_steps' than 'warmup_steps'")
    return {key: curve[key] for key in given} if is_curve else curve["points"]


Schedule = Annotated[Any, BeforeValidator(lambda given: None if given is None else _checked(given))]


def scheduled_value(schedule: Any, timestep: float, peak: float = 0) -> float:
    """A schedule's value at `timestep`. `peak` scales any that is not piecewise."""
    if not isinstance(schedule, Mapping):
        schedule = {"type": "piecewise", "points": schedule}
    kind, warmup = schedule["type"], schedule.get("warmup_steps", 0)
    if kind == "piecewise":
        timesteps, values = zip(*schedule["points"], strict=True)
        peak = float(np.interp(timestep, timesteps, values))
    if timestep < warmup:
        return peak * timestep / warmup
    if kind == "inverse_sqrt":
        return peak * math.sqrt(warmup / timestep)
    if kind in ("constant", "piecewise"):
        return peak
    done = min((timestep - warmup) / (schedule["total_steps"] - warmup), 1)
    left = 1 - done if kind == "linear" else (1 + math.cos(math.pi * done)) / 2
    return left * peak + (1 - left) * schedule.get("final", 0)


@functools.cache
def schedule_section(names: tuple[str, ...]) -> type[Section]:
    """Declares the key `<name>_schedule` for each name."""
    fields: dict[str, Any] = {f"{name}_schedule": (Schedule, None) for name in names}
    return create_model("Schedules", __base__=Section, **fields)
