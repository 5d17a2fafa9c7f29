"""Statistics of an asynchronous learner: its policy lag, queue depth and idle share."""

from collections import deque
from typing import NamedTuple

import numpy as np

from rollflow.batches import SampleBatch
from rollflow.core.arrays import to_numpy

_WINDOW = 50


def lag_of(batch: SampleBatch, version: int) -> tuple[float, int] | None:
    """Returns the mean and the most updates between a batch's sampling weights and `version`."""
    if SampleBatch.WEIGHTS_VERSION not in batch or not batch.count:
        return None
    sampled_by = np.asarray(to_numpy(batch[SampleBatch.WEIGHTS_VERSION]))
    return version - float(sampled_by.mean()), version - int(sampled_by.min())


class _Update(NamedTuple):
    idle_s: float
    busy_s: float
    queue_depth: int
    lags: list[tuple[float, int]]


class LearnerStats:
    """Statistics over the latest updates. One thread may add while another reads."""

    def __init__(self) -> None:
        self._updates: deque[_Update] = deque(maxlen=_WINDOW)

    def add(
        self, idle_s: float, busy_s: float, queue_depth: int, lags: list[tuple[float, int] | None]
    ) -> None:
        self._updates.append(_Update(idle_s, busy_s, queue_depth, [lag for lag in lags if lag]))

    def summary(self) -> dict[str, float]:
        updates, nan = list(self._updates), float("nan")
        lags = [lag for update in updates for lag in update.lags]
        idle_s = sum(update.idle_s for update in updates)
        total_s = idle_s + sum(update.busy_s for update in updates)
        depths = [update.queue_depth for update in updates]
        return {
            "policy_lag": sum(mean for mean, _ in lags) / len(lags) if lags else nan,
            "policy_lag_max": max((most for _, most in lags), default=nan),
            "learner_queue_depth": sum(depths) / len(depths) if depths else nan,
            "learner_idle_share": idle_s / total_s if total_s else nan,
        }
