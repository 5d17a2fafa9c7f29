"""The running statistics of wrappers such as Gymnasium's `NormalizeObservation`.

A policy depends on them as it does on its weights, but they live in the environments.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AsyncVectorEnv

Statistics = dict[str, dict[str, Any]]
"""`mean`, `var` and `count`, by the name of what keeps them."""

_FIELDS = ("mean", "var", "count")
_INNER = ("env", "venv", "aec_env")
# Wrappers in other processes cannot be searched, so they are asked for Gymnasium's names.
_GYMNASIUMS = {"obs_rms": "NormalizeObservation", "return_rms": "NormalizeReward"}


class Tracker(NamedTuple):
    """One set of running statistics inside an environment."""

    name: str
    """The wrapper's class and attribute."""
    moments: Any
    """An object like Gymnasium's `RunningMeanStd`."""
    store: Callable[[], None] = lambda: None
    """Sends `moments` back, if it is a copy from another process."""


def trackers_in(env: Any) -> list[Tracker]:
    """Returns the trackers of each wrapper and member, except those whose updates are off."""
    return list(_trackers(env, Counter()))


def _trackers(layer: Any, uses: Counter[str]) -> Iterator[Tracker]:
    attributes = getattr(layer, "__dict__", {})
    if isinstance(layer, AsyncVectorEnv):
        yield from _in_other_processes(layer)
    if attributes.get("_update_running_mean", True):
        for attribute, moments in _running_moments(attributes):
            name = f"{type(layer).__name__}.{attribute}"
            uses[name] += 1
            yield Tracker(name if uses[name] == 1 else f"{name}#{uses[name]}", moments)
    members = attributes.get("envs")
    inner = [attributes.get(name) for name in _INNER]
    for env in [*inner, *(members if isinstance(members, list) else ())]:
        if hasattr(env, "step") and env is not layer:
            yield from _trackers(env, uses.copy())


def _running_moments(attributes: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in attributes.items():
        parts = value if isinstance(value, dict) else {None: value}
        for key, part in parts.items():
            if all(hasattr(type(part), "update") and _has(part, field) for field in _FIELDS):
                yield name if key is None else f"{name}[{key}]", part


def _has(moments: Any, field: str) -> bool:
    """Returns whether `field` is data. A data frame's `mean` is a method, and no statistic."""
    return hasattr(moments, field) and not callable(getattr(moments, field))


def _in_other_processes(env: AsyncVectorEnv) -> Iterator[Tracker]:
    def all_have(attribute: str) -> bool:
        return all(env.call("has_wrapper_attr", attribute))

    for attribute, wrapper in _GYMNASIUMS.items():
        if all_have(attribute) and all_have("update_running_mean"):
            copies = list(env.get_attr(attribute))
            store = functools.partial(env.set_attr, attribute, copies)
            yield from (Tracker(f"{wrapper}.{attribute}", one, store) for one in copies)


def read_statistics(envs: Iterable[Any]) -> Statistics:
    """Returns the pooled statistics of these environments."""
    return pooled(
        {tracker.name: {field: getattr(tracker.moments, field) for field in _FIELDS}}
        for env in envs
        for tracker in trackers_in(env)
    )


def pooled(each: Iterable[Statistics]) -> Statistics:
    """Combines statistics by name. `count` is their mean count, which suits one environment."""
    by_name: dict[str, list[dict[str, Any]]] = {}
    for statistics in each:
        for name, moments in statistics.items():
            by_name.setdefault(name, []).append(moments)
    return {name: _pooled(moments) for name, moments in by_name.items()}


def _pooled(each: list[dict[str, Any]]) -> dict[str, Any]:
    means, variances, counts = (np.array([one[f] for one in each], float) for f in _FIELDS)
    weights = counts if counts.any() else None
    mean = np.average(means, 0, weights)
    var = np.average(variances + (means - mean) ** 2, 0, weights)
    return {"mean": np.asarray(mean), "var": np.asarray(var), "count": float(counts.mean())}


def fits(tracker: Tracker, statistics: Statistics) -> bool:
    """Returns whether `statistics` has an entry of this tracker's name and shape."""
    if tracker.name not in statistics:
        return False
    # Some start as scalars, and take the observations' shape from the first one.
    return np.shape(tracker.moments.mean) in ((), statistics[tracker.name]["mean"].shape)


def write_statistics(tracker: Tracker, statistics: Statistics) -> None:
    moments, given = tracker.moments, statistics[tracker.name]
    dtype = np.result_type(np.asarray(moments.mean).dtype, np.float32)
    moments.mean, moments.var = given["mean"].astype(dtype), given["var"].astype(dtype)
    moments.count = given["count"]
    tracker.store()


def restore_statistics(envs: Iterable[Any], statistics: Statistics) -> None:
    """Writes `statistics` into environments that start anew in the middle of a run."""
    for env in envs:
        for tracker in trackers_in(env):
            if fits(tracker, statistics):
                write_statistics(tracker, statistics)


def freeze(tracker: Tracker) -> None:
    """Stops the tracker from updating."""
    tracker.moments.update = _ignore  # Not a lambda, which another process could not unpickle.
    tracker.store()


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass


def is_of_rewards(name: str) -> bool:
    return "reward" in name.lower() or name.partition(".")[2].startswith("ret")


def observation_normalizers(each: Iterable[Statistics | None]) -> list[str]:
    """Returns the wrappers whose running statistics a policy's observations go through."""
    names = {name for statistics in each for name in statistics or () if not is_of_rewards(name)}
    return sorted({name.partition(".")[0] for name in names})
