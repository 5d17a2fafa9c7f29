"""Operators that turn a training stream into result dictionaries."""

import math
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from rollflow.batches import DEFAULT_POLICY_ID
from rollflow.core.errors import ConfigError, check_count, describe
from rollflow.core.notices import warn_once
from rollflow.core.settings import Config, Count, CountOrZero, NonNegative, Section, merged
from rollflow.dataflow import LocalIterator, MetricsContext
from rollflow.dataflow.answer_order import current_order
from rollflow.execution.common import (
    AGENT_STEPS_SAMPLED_COUNTER,
    LEARNER_INFO,
    STEPS_SAMPLED_COUNTER,
    STEPS_TRAINED_COUNTER,
    STEPS_TRAINED_THIS_ITER_COUNTER,
    get_shared_metrics,
    steps_so_far,
)
from rollflow.learning.statistics import fetched
from rollflow.sampling.episodes import EpisodeSummary
from rollflow.workers import WorkerSet

_ITEMS_BEFORE_A_NOTICE = 1000


class ReportingConfig(Section):
    """The config keys that `StandardMetricsReporting` reads."""

    timesteps_per_iteration: CountOrZero = 0
    """The fewest steps between results. With 0, every batch gives one."""
    min_time_s_per_reporting: NonNegative | None = None
    """The fewest seconds between results. Where an iteration ends then depends on the clock."""
    min_iter_time_s: NonNegative | None = None
    """An older name of `min_time_s_per_reporting`."""
    metrics_num_episodes_for_smoothing: Count = 100
    """Episode statistics cover this many of the latest episodes, or all of an iteration's."""


def StandardMetricsReporting(
    train_op: LocalIterator[Any],
    workers: WorkerSet,
    config: Config,
    selected_workers: Sequence[Any] | None = None,
    by_steps_trained: bool = False,
) -> LocalIterator[dict[str, Any]]:
    """Runs `train_op`, and gives a result whenever the config's steps and seconds have passed.

    The episodes are those of `selected_workers`, or of all. The steps are sampled ones, or trained
    ones with `by_steps_trained`.
    """
    if not isinstance(train_op, LocalIterator):
        raise TypeError(
            f"StandardMetricsReporting wants a LocalIterator, not {describe(train_op)}."
        )
    settings = ReportingConfig.read(config)
    steps = settings["timesteps_per_iteration"]
    seconds = max(settings["min_time_s_per_reporting"] or 0, settings["min_iter_time_s"] or 0)
    if steps:
        train_op = train_op.filter(OncePerTimestepsElapsed(steps, by_steps_trained))
    if seconds:
        train_op = train_op.filter(OncePerTimeInterval(seconds))
    history = settings["metrics_num_episodes_for_smoothing"]
    return train_op.for_each(CollectMetrics(workers, history, selected_workers, by_steps_trained))


class CollectMetrics:
    """Returns a result for any item: the workers' episode statistics and the plan's metrics.

    The statistics cover the episodes since the last result, and at least `min_history`.
    """

    def __init__(
        self,
        workers: WorkerSet,
        min_history: int = 100,
        selected_workers: Sequence[Any] | None = None,
        by_steps_trained: bool = False,
    ) -> None:
        self.workers = workers
        self.min_history = check_count("min_history", min_history)
        self.selected_workers = selected_workers
        self._counter = STEPS_TRAINED_COUNTER if by_steps_trained else STEPS_SAMPLED_COUNTER
        self._history: list[EpisodeSummary] = []
        self._custom_keys: list[str] = []
        self._episodes_total = 0
        self._steps_reported = 0

    def __call__(self, item: Any = None) -> dict[str, Any]:
        total, latest = self.workers.take_episodes(self.selected_workers)
        episodes = (self._history + latest)[-max(self.min_history, len(latest)) :]
        self._history = episodes[-self.min_history :]
        self._episodes_total += total
        metrics = get_shared_metrics()
        steps = metrics.counters[self._counter]
        policy_ids = getattr(self.workers.local_worker(), "policy_map", (DEFAULT_POLICY_ID,))
        result: dict[str, Any] = summarize_episodes(episodes, policy_ids) | {
            "episodes_this_iter": total,
            "episodes_total": self._episodes_total,
            "timesteps_this_iter": steps - self._steps_reported,
            "timesteps_total": metrics.counters[STEPS_SAMPLED_COUNTER],
            "agent_timesteps_total": metrics.counters[AGENT_STEPS_SAMPLED_COUNTER],
            "num_healthy_workers": len(self.workers.healthy_workers()),
            "timers": _timers(metrics),
            "info": _info(metrics),
        }
        self._drop_untrained(result["info"])
        # A key stays when no recent episode has it, since Tune refuses a result without its metric.
        custom = dict.fromkeys(self._custom_keys, math.nan) | result["custom_metrics"]
        result["custom_metrics"], self._custom_keys = custom, list(custom)
        self._steps_reported = steps
        _start_iteration(metrics)
        return result

    def _drop_untrained(self, info: dict[str, Any]) -> None:
        """Removes the last statistics of policies that a change of the league has stopped."""
        local = self.workers.local_worker()
        if LEARNER_INFO in info and hasattr(local, "league") and local.league.is_changed:
            trained = {*local.policies_to_train, *self.workers.named_by_operators}
            info[LEARNER_INFO] = {k: v for k, v in info[LEARNER_INFO].items() if k in trained}

    def get_state(self) -> dict[str, Any]:
        """Returns the recent episodes and the totals."""
        return {
            "history": [tuple(episode) for episode in self._history],
            "custom_keys": list(self._custom_keys),
            "episodes_total": self._episodes_total,
            "steps_reported": self._steps_reported,
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restores what `get_state` returned."""
        self._history = [EpisodeSummary(*episode) for episode in state["history"]]
        self._custom_keys = list(state.get("custom_keys", ()))
        self._episodes_total = state["episodes_total"]
        self._steps_reported = state["steps_reported"]


def summarize_episodes(
    episodes: Sequence[EpisodeSummary], policy_ids: Collection[str] = (DEFAULT_POLICY_ID,)
) -> dict[str, Any]:
    """Returns the episode keys of a result. Without episodes they are NaN."""
    rewards = _spread("episode_reward", [episode.reward for episode in episodes])
    by_name: dict[str, list[float]] = {}
    for episode in episodes:
        for name, value in (episode.custom_metrics or {}).items():
            if np.shape(value) != () or np.asarray(value).dtype.kind not in "biuf":
                raise TypeError(
                    f"The custom metric {name!r} must be a number, not {describe(value)}."
                )
            by_name.setdefault(name, []).append(value)
    custom = {k: v for name, values in by_name.items() for k, v in _spread(name, values).items()}
    return rewards | {
        "episode_len_mean": float(np.mean([e.length for e in episodes])) if episodes else math.nan,
        "policy_reward_mean": _policy_means(episodes, policy_ids),
        "custom_metrics": custom,
    }


def _policy_means(episodes: Sequence[EpisodeSummary], ids: Collection[str]) -> dict[str, float]:
    """Returns the mean return of an agent that each policy played."""
    played: dict[str, list[tuple[float, int]]] = {name: [] for name in ids}
    for episode in episodes:
        for name, (total, agents) in episode.policy_rewards.items():
            if not math.isnan(total):
                played.setdefault(name, []).append((float(total), agents))
    return {
        name: sum(total for total, _ in each) / sum(n for _, n in each) if each else math.nan
        for name, each in played.items()
    }


def _spread(name: str, values: Sequence[float]) -> dict[str, Any]:
    known = [float(value) for value in values if not math.isnan(value)] or [math.nan]
    mean = sum(known) / len(known)
    return {f"{name}_mean": mean, f"{name}_min": min(known), f"{name}_max": max(known)}


def _timers(metrics: MetricsContext) -> dict[str, Any]:
    timers: dict[str, Any] = {name: _timers(scope) for name, scope in metrics.scopes.items()}
    for name, timer in list(metrics.timers.items()):
        timers[f"{name}_time_ms"] = round(1000 * timer.mean, 3)
        if timer.has_units_processed():
            timers[f"{name}_throughput"] = round(timer.mean_throughput, 3)
    return timers


def _info(metrics: MetricsContext) -> dict[str, Any]:
    scopes = {name: _info(scope) for name, scope in metrics.scopes.items()}
    for name in scopes:
        if name in metrics.info or name in metrics.counters:
            raise ConfigError(
                f"The scope {name!r} would hide info[{name!r}]. Give it another name."
            )
    return {**merged(fetched(metrics.info), {}), **metrics.counters, **scopes}


def _start_iteration(metrics: MetricsContext) -> None:
    for scope in metrics.scopes.values():
        _start_iteration(scope)
    if STEPS_TRAINED_THIS_ITER_COUNTER in metrics.counters:
        metrics.counters[STEPS_TRAINED_THIS_ITER_COUNTER] = 0


class OncePerTimeInterval:
    """For `filter`: true when `delay` seconds have passed since it last was, or since the start."""

    resumable = True

    def __init__(self, delay: float) -> None:
        self.delay = delay
        self._since: float | None = None

    def _on_fetch_start(self) -> None:
        if self._since is None:
            self._since = time.monotonic()

    def __call__(self, item: Any = None) -> bool:
        self._on_fetch_start()
        has_passed = time.monotonic() - (self._since or 0) >= self.delay
        if current_order().ask("interval", lambda: [int(has_passed)], (0, 1)) != [1]:
            return False
        self._since = time.monotonic()
        return True


class OncePerTimestepsElapsed:
    """For `filter`: true when `steps` steps have been sampled since it last was."""

    def __init__(self, steps: int, by_steps_trained: bool = False) -> None:
        self.steps = check_count("steps", steps, least=0)
        self._counter = STEPS_TRAINED_COUNTER if by_steps_trained else STEPS_SAMPLED_COUNTER
        self._last = self._items = 0

    def __call__(self, item: Any = None) -> bool:
        now = steps_so_far(self._counter)
        self._items += 1
        if not now and self.steps and self._items == _ITEMS_BEFORE_A_NOTICE:
            warn_once(f"No stage of the plan counts {self._counter!r}, so no result will come.")
        if now - self._last < self.steps:
            return False
        self._last = now
        return True

    def get_state(self) -> dict[str, Any]:
        """Returns the step count when it was last true."""
        return {"last": self._last}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restores what `get_state` returned."""
        self._last = state["last"]
