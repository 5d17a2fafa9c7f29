"""Reduces the statistics of towers and minibatches to one `info` dictionary."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollflow.core.arrays import to_numpy
from rollflow.core.errors import describe
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor

LEARNER_STATS_KEY = "learner_stats"
CUSTOM_METRICS_KEY = "custom_metrics"
TD_ERROR = "td_error"
GRADIENT_NORM = "grad_gnorm"
_CUSTOM = f"{CUSTOM_METRICS_KEY}/"
_EXTREMES = {"min_": ops.amin, "max_": ops.amax}

Merge = Callable[[Sequence[Sequence[Tensor]], Sequence[float]], Tensor]
Layout = tuple[tuple[str, int, Merge | None], ...]
"""Each statistic's name, how many numbers it takes, and what merges them."""


class Spanning(NamedTuple):
    """A statistic that is not a mean over rows, such as a variance, for a loss to return.

    `parts` are the scalars that one tower computes. `merge` takes each tower's parts and each
    tower's share of the rows, and returns the statistic. Write it with `ops`.
    """

    merge: Merge
    parts: Sequence[Tensor]


class Packed(NamedTuple):
    """One tower's statistics as one vector, or as a matrix with a row for each step."""

    layout: Layout
    values: Tensor
    td_error: Tensor | None


def pack(
    statistics: Mapping[str, Any],
    rows: int,
    is_only_tower: bool,
    stack: Callable[[list[Any]], Tensor],
) -> Packed:
    """Packs one tower's statistics into a vector, so that they reach the host in one copy.

    `stack` is the backend's function from numbers and tensors to the vector of their means.
    """
    layout: list[tuple[str, int, Merge | None]] = []
    numbers: list[Any] = []
    for name, value in statistics.items():
        if isinstance(value, Spanning) and not is_only_tower:
            layout.append((name, len(value.parts), value.merge))
            numbers += value.parts
        elif name != TD_ERROR:
            if isinstance(value, Spanning):
                value = value.merge([value.parts], [1.0])
            elif not (hasattr(value, "shape") or isinstance(value, int | float)):
                raise TypeError(f"The statistic {name!r} must be a number, not {describe(value)}.")
            elif (kind := name.removeprefix(_CUSTOM)[:4]) in _EXTREMES and len(
                getattr(value, "shape", ())
            ):
                value = _EXTREMES[kind](ops.to_float(value))
            layout.append((name, 1, None))
            numbers.append(value)
    if (td_error := statistics.get(TD_ERROR)) is not None:
        if tuple(td_error.shape) != (rows,):
            raise ValueError(f"td_error must have the shape [rows], not {list(td_error.shape)}.")
        td_error = ops.stop_gradient(td_error)
    return Packed(tuple(layout), stack(numbers), td_error)


class Updates:
    """The statistics of the gradient steps of one call, on the host."""

    def __init__(self, norm_names: Sequence[str] = (GRADIENT_NORM,)) -> None:
        self._norm_names = norm_names
        self._values: defaultdict[str, list[float]] = defaultdict(list)
        self._rows: defaultdict[str, list[int]] = defaultdict(list)
        self._td_errors: list[np.ndarray | None] = []

    def add(self, towers: Sequence[Packed], rows: Sequence[int], norms: np.ndarray) -> None:
        """Adds steps in which the towers had these numbers of rows. Arrays have a row per step."""
        spanning: defaultdict[tuple[str, Merge], list[Any]] = defaultdict(list)
        for tower, count in zip(towers, rows, strict=True):
            columns = iter(tower.values.T.tolist())
            for name, width, merge in tower.layout:
                if merge is None:
                    self._add(name, next(columns), count)
                else:
                    spanning[name, merge].append(
                        ([np.array(next(columns)) for _ in range(width)], count)
                    )
        for (name, merge), given in spanning.items():
            total = sum(count for _, count in given)
            with np.errstate(all="ignore"):
                merged = merge([parts for parts, _ in given], [n / total for _, n in given])
            self._add(name, merged.tolist(), total)
        for name, of_group in zip(self._norm_names, norms.T.tolist(), strict=True):
            self._add(name, of_group, sum(rows))
        if GRADIENT_NORM not in self._norm_names:
            self._add(GRADIENT_NORM, np.hypot.reduce(norms, 1).tolist(), sum(rows))
        errors = [tower.td_error for tower in towers if tower.td_error is not None]
        self._td_errors += list(np.concatenate(errors, 1)) if len(errors) == len(towers) else [None]

    def _add(self, name: str, values: list[float], rows: int) -> None:
        self._values[name] += values
        self._rows[name] += [rows] * len(values)

    def non_finite(self) -> list[str]:
        """Returns the names of the statistics that were NaN or infinite in some step."""
        return [n for n, v in self._values.items() if not np.isfinite(v).all()]

    def info(self, minibatches: Sequence[np.ndarray], extra: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the `info` of these steps, with `extra` among the learner's statistics."""
        reduced = {
            name: reduce_statistic(name, values, self._rows[name])
            for name, values in self._values.items()
        }
        return _info(reduced | dict(extra), self._td_errors, minibatches)


def reduce_statistic(name: str, values: Any, rows: Sequence[float]) -> float:
    """Returns the mean weighted by rows, or the extreme for `min_*` and `max_*`. Skips NaNs."""
    if len(values) == 1 and rows[0] > 0:
        return float(values[0])
    known = [(float(x), n) for x, n in zip(values, rows, strict=True) if x == x and n > 0]
    if not known:
        return float("nan")
    least, most = min(known)[0], max(known)[0]
    name = name.removeprefix(_CUSTOM)
    # A constant comes back exactly, so that a learning rate reads as it was set.
    if name.startswith("min_") or least == most:
        return least
    if name.startswith("max_"):
        return most
    return float(sum(value * weight for value, weight in known) / sum(n for _, n in known))


def learner_info(
    updates: Sequence[Mapping[str, Any]], minibatches: Sequence[np.ndarray]
) -> dict[str, Any]:
    """Merges one policy's updates, each an `info` or plain statistics, into one `info`.

    Numbers are reduced over the updates. Of any other value, the last is kept.
    """
    rows = [len(minibatch) for minibatch in minibatches]
    flats, reduced = [flat_statistics(update) for update in updates], {}
    for name in dict.fromkeys(name for flat in flats for name in flat if name != TD_ERROR):
        values = [flat.get(name, np.nan) for flat in flats]
        if all(isinstance(value, float | int | np.number) for value in values):
            reduced[name] = reduce_statistic(name, values, rows)
        else:
            reduced[name] = next(flat[name] for flat in reversed(flats) if name in flat)
    return _info(reduced, [update.get(TD_ERROR) for update in updates], minibatches)


def _info(
    reduced: Mapping[str, Any], td_errors: Sequence[Any], minibatches: Sequence[np.ndarray]
) -> dict[str, Any]:
    """Sorts statistics into an `info`. `td_error` has each row's latest value, in batch order."""
    info: dict[str, Any] = {LEARNER_STATS_KEY: {}, CUSTOM_METRICS_KEY: {}}
    for name, value in reduced.items():
        group = CUSTOM_METRICS_KEY if name.startswith(_CUSTOM) else LEARNER_STATS_KEY
        info[group][name.removeprefix(_CUSTOM)] = value
    if len(td_errors) == 1 and td_errors[0] is not None:
        order = to_numpy(minibatches[0]).argsort()
        info[TD_ERROR] = np.asarray(to_numpy(td_errors[0]), np.float32)[order]
    elif td_errors and all(errors is not None for errors in td_errors):
        minibatches = [to_numpy(rows) for rows in minibatches]
        was_trained = np.bincount(np.concatenate(minibatches)) > 0
        latest = np.empty(len(was_trained), np.float32)
        for errors, minibatch in zip(td_errors, minibatches, strict=True):
            latest[minibatch] = to_numpy(errors)
        info[TD_ERROR] = latest[was_trained]
    return info


class Deferred(MutableMapping[str, float]):
    """A group of an `info`'s statistics that stay on a GPU until one is read."""

    def __init__(self, fetch_info: Callable[[], Mapping[str, Any]], group: str) -> None:
        self._fetch_info, self._group = fetch_info, group

    def __getitem__(self, name: str) -> float:
        return self._fetch_info()[self._group][name]

    def __setitem__(self, name: str, value: float) -> None:
        self._fetch_info()[self._group][name] = value

    def __delitem__(self, name: str) -> None:
        del self._fetch_info()[self._group][name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fetch_info()[self._group])

    def __len__(self) -> int:
        return len(self._fetch_info()[self._group])

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def fetched(info: Any) -> Any:
    """Returns a copy of nested dictionaries, with nothing left on a device."""
    if type(info) not in (dict, Deferred):
        return to_numpy(info)
    return {key: fetched(value) for key, value in info.items()}


def merged_info(infos: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Returns one policy's `info` with the statistics of all these. A later one's value wins."""
    merged: dict[str, Any] = {}
    for info in infos:
        for key, value in info.items():
            merged[key] = {**merged.get(key, {}), **value} if isinstance(value, Mapping) else value
    return merged


def with_custom_metrics(info: dict[str, Any], custom: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `info` with these added to its custom metrics."""
    if not custom:
        return info
    return {**info, CUSTOM_METRICS_KEY: {**info.get(CUSTOM_METRICS_KEY, {}), **custom}}


def flat_statistics(update: Mapping[str, Any]) -> dict[str, Any]:
    """Flattens an `info` to one level. Custom metrics get the prefix `custom_metrics/`."""
    flat = dict(update)
    custom = {_CUSTOM + name: value for name, value in flat.pop(CUSTOM_METRICS_KEY, {}).items()}
    return {**flat.pop(LEARNER_STATS_KEY, {}), **flat, **custom}


LossAndStatistics = tuple[Tensor, dict[str, Tensor]]
