"""Settings that change as steps are sampled."""

import functools
import itertools
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BeforeValidator, create_model

from rollflow.core.settings import NonNegative, Section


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


Schedule = Annotated[
    list[list[NonNegative]], BeforeValidator(_shaped_like_points), AfterValidator(_in_time_order)
]


def scheduled_value(points: Sequence[Sequence[float]], timestep: float) -> float:
    """Linear between the points, and constant before the first and after the last."""
    timesteps, values = zip(*points, strict=True)
    return float(np.interp(timestep, timesteps, values))


@functools.cache
def schedule_section(names: tuple[str, ...]) -> type[Section]:
    """Declares the key `<name>_schedule` for each name."""
    fields: dict[str, Any] = {f"{name}_schedule": (Schedule | None, None) for name in names}
    return create_model("Schedules", __base__=Section, **fields)
