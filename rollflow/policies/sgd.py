"""The one minibatch indexer, and how the statistics of several updates become one set."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rollflow.core.errors import check_count

LEARNER_STATS_KEY = "learner_stats"
CUSTOM_METRICS_KEY = "custom_metrics"
TD_ERROR = "td_error"
_CUSTOM = f"{CUSTOM_METRICS_KEY}/"


def minibatch_rows(
    count: int, size: int, epochs: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Every row once per epoch, in a new order. A `size` of 0 means the whole batch."""
    size = check_count("sgd_minibatch_size", size, least=0) or count
    for _ in range(check_count("num_sgd_iter", epochs)):
        order = rng.permutation(count) if size < count else np.arange(count)
        for start in range(0, count, size):
            yield order[start : start + size]


def reduce_statistic(name: str, values: Sequence[float], rows: Sequence[int]) -> float:
    """`min_*` and `max_*` take the extreme, the rest a mean weighted by rows. NaNs are skipped."""
    known = [(float(v), n) for v, n in zip(values, rows, strict=True) if not math.isnan(v)]
    if not known:
        return math.nan
    if (name := name.removeprefix(_CUSTOM)).startswith(("min_", "max_")):
        return (min if name.startswith("min_") else max)(value for value, _ in known)
    if len({value for value, _ in known}) == 1:
        return known[0][0]  # Exactly, so that a learning rate reads as it was set.
    return sum(value * n for value, n in known) / sum(n for _, n in known)


def reduce_statistics(updates: Sequence[Mapping[str, Any]], rows: Sequence[int]) -> dict[str, Any]:
    """Reduces each number over the updates. Of anything else, the last is kept."""
    reduced = {}
    for name in dict.fromkeys(name for update in updates for name in update):
        values = [update.get(name, math.nan) for update in updates]
        if all(isinstance(value, float | int | np.number) for value in values):
            reduced[name] = reduce_statistic(name, values, rows)
        else:
            reduced[name] = next(u[name] for u in reversed(updates) if name in u)
    return reduced


def learner_info(
    updates: Sequence[Mapping[str, Any]], minibatches: Sequence[np.ndarray]
) -> dict[str, Any]:
    """One policy's `info`, from what each of its updates returned.

    An update gives an `info` of its own, or just statistics. `td_error` stays per row, in batch
    order, with the latest value for each.
    """
    rows = [len(minibatch) for minibatch in minibatches]
    reduced = reduce_statistics([flat_statistics(update) for update in updates], rows)
    reduced.pop(TD_ERROR, None)
    info: dict[str, Any] = {LEARNER_STATS_KEY: {}, CUSTOM_METRICS_KEY: {}}
    for name, value in reduced.items():
        group = CUSTOM_METRICS_KEY if name.startswith(_CUSTOM) else LEARNER_STATS_KEY
        info[group][name.removeprefix(_CUSTOM)] = value
    if all(TD_ERROR in update for update in updates):
        trained = np.unique(np.concatenate(minibatches))
        info[TD_ERROR] = np.empty(len(trained), np.float32)
        for update, minibatch in zip(updates, minibatches, strict=True):
            info[TD_ERROR][np.searchsorted(trained, minibatch)] = update[TD_ERROR]
    return info


def with_custom_metrics(info: dict[str, Any], custom: Mapping[str, Any]) -> dict[str, Any]:
    if not custom:
        return info
    return {**info, CUSTOM_METRICS_KEY: {**info.get(CUSTOM_METRICS_KEY, {}), **custom}}


def flat_statistics(update: Mapping[str, Any]) -> dict[str, Any]:
    """One level of names. Custom metrics keep their place by a prefix."""
    flat = dict(update)
    custom = {_CUSTOM + name: value for name, value in flat.pop(CUSTOM_METRICS_KEY, {}).items()}
    return {**flat.pop(LEARNER_STATS_KEY, {}), **flat, **custom}
