"""Each setting's final score over its seeds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rollflow.core.notices import warn_once
from rollflow.results.curves import curve
from rollflow.results.intervals import bootstrap_interval, interquartile_mean
from rollflow.results.runs import Run


class Score(NamedTuple):
    """One row of a comparison. A figure that its runs cannot give is NaN."""

    setting: str
    runs: int
    left_out: int
    iqm: float = math.nan
    low: float = math.nan
    high: float = math.nan
    mean: float = math.nan
    first_end: float = math.nan
    last_end: float = math.nan
    """With `first_end`, the range of `x` over which the runs' scores were taken."""


def score(label: str, runs: Sequence[Run], x: str, y: str, last: int, at: float | None) -> Score:
    """Scores each run by the mean of its `last` values of `y`, up to its end or where `x` is `at`.

    A run that did not get that far is left out, since its score would not be comparable.
    """
    scores, ends = [], []
    for run in runs:
        points = curve(run, x, y)
        got_there = run.is_finished
        if at is not None:
            got_there, points = bool((curve(run, x, x) >= at).any()), points[points[:, 0] <= at]
        if not got_there:
            goal = "met its stop condition" if at is None else f"reached {at:,.10g}"
            warn_once(f"{run.folder} has not {goal}, and is left out.")
        elif not len(points):
            warn_once(f"{run.folder} has no number under {y!r}, and is left out.")
        else:
            scores.append(points[-last:, 1].mean())
            ends.append(points[-1, 0])
    counts = label, len(scores), len(runs) - len(scores)
    if not scores:
        return Score(*counts)
    values = np.sort(scores)
    low, high = bootstrap_interval(values) if len(values) > 1 else (math.nan, math.nan)
    figures = interquartile_mean(values), low, high, values.mean(), min(ends), max(ends)
    return Score(*counts, *map(float, figures))
