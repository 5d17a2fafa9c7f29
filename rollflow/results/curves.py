"""Putting the learning curves of several seeds on one axis."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rollflow.core.errors import ConfigError
from rollflow.core.notices import warn_once
from rollflow.results.intervals import bootstrap_interval, interquartile_mean
from rollflow.results.runs import Run

_MOST_POINTS = 2000
_RESAMPLES = 2000


class Band(NamedTuple):
    """The middle of several runs at each `x`, and the two edges of a band around it."""

    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    runs: int


def band(
    runs: Sequence[Run], x: str, y: str, smooth: int = 1, kind: str = "interval"
) -> Band | None:
    """Returns the band of `y` over the stretch of `x` that all the runs cover, or None.

    Each run is first averaged over its last `smooth` values. The kind `interval` is the
    interquartile mean with its bootstrap interval, and `range` the mean with the extremes.
    """
    curves = []
    for run in runs:
        if len(points := curve(run, x, y)):
            curves.append(np.column_stack([points[:, 0], _trailing_mean(points[:, 1], smooth)]))
        else:
            warn_once(f"{run.folder} has no number under {y!r}, and is left out.")
    if not curves:
        return None
    first, last = max(one[0, 0] for one in curves), min(one[-1, 0] for one in curves)
    if first > last:
        folders = ", ".join(str(run.folder) for run in runs)
        raise ConfigError(f"These seeds have no stretch of {x!r} in common: {folders}.")
    if (longest := max(one[-1, 0] for one in curves)) > 1.05 * last:
        warn_once(f"A line ends with its shortest run, at {last:,.0f}. One ran to {longest:,.0f}.")
    at = np.unique(np.concatenate([one[:, 0] for one in curves]).clip(first, last))
    at = at if len(at) <= _MOST_POINTS else np.linspace(first, last, _MOST_POINTS)
    values = np.array([np.interp(at, *one.T) for one in curves])
    if kind == "range":
        return Band(at, values.mean(0), values.min(0), values.max(0), len(curves))
    low, high = bootstrap_interval(values, _RESAMPLES)
    return Band(at, interquartile_mean(values), low, high, len(curves))


def curve(run: Run, x: str, y: str) -> np.ndarray:
    """Returns (x, y) rows for the results that have both numbers."""
    pairs = [(result[x], result[y]) for result in run.results]
    points = [p for p in pairs if all(isinstance(v, int | float) and math.isfinite(v) for v in p)]
    if any(before[0] > after[0] for before, after in itertools.pairwise(points)):
        raise ConfigError(
            f"{x!r} goes down in {run.folder}. For --x, choose a key that only rises."
        )
    return np.array(list(dict(points).items()), float).reshape(-1, 2)


def _trailing_mean(values: np.ndarray, window: int) -> np.ndarray:
    window = min(window, len(values))
    counts = np.minimum(np.arange(1, len(values) + 1), window)
    return np.convolve(values, np.ones(window))[: len(values)] / counts
