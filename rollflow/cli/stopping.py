"""When a run ends."""

import math
from collections.abc import Mapping
from typing import Any

from rollflow.cli.results import flattened, numbers
from rollflow.core.errors import ConfigError, suggest
from rollflow.core.notices import say_once

_STANDARD_KEYS = (
    "episode_reward_mean",
    "episode_reward_min",
    "episode_reward_max",
    "episode_len_mean",
    "episode_cost_mean",
    "episodes_this_iter",
    "episodes_total",
    "timesteps_this_iter",
    "timesteps_total",
    "agent_timesteps_total",
    "training_iteration",
    "time_this_iter_s",
    "time_total_s",
    "num_healthy_workers",
    "policy_reward_mean/default_policy",
    "info/num_steps_sampled",
    "info/num_steps_trained",
    "info/num_steps_trained_this_iter",
    "info/num_agent_steps_sampled",
    "info/num_agent_steps_trained",
)
# Which keys lie under these depends on the plan and the loss, so the first result decides.
_OPEN_GROUPS = (
    "info/learner/",
    "info/cost/",
    "info/curiosity/",
    "info/training_step",
    "timers/",
    "evaluation/",
    "policy_reward_mean/",
)
# These may first turn up at any time.
_LATE_GROUPS = ("custom_metrics/", "evaluation/custom_metrics/")


class StopCriteria:
    """Met when any result key reaches its value. A key that can never come is refused."""

    def __init__(self, criteria: Mapping[str, Any], has_own_keys: bool) -> None:
        self.goals = {key: _as_goal(key, value) for key, value in flattened(criteria).items()}
        self._seen: set[str] = set()
        for key in self.goals:
            known = key in _STANDARD_KEYS or key.startswith(_OPEN_GROUPS + _LATE_GROUPS)
            if not known and not has_own_keys:
                # Today's RLlib says "return", and nests the key.
                meant = key.removeprefix("env_runners/").replace("return", "reward")
                raise ConfigError(f"Unknown stop key {key!r}. {suggest(meant, _STANDARD_KEYS)}")

    def reached_by(self, result: Mapping[str, Any]) -> str | None:
        values = numbers(result)
        reached = (key for key, goal in self.goals.items() if values.get(key, math.nan) >= goal)
        return next((f"{key} reached {self.goals[key]:,.10g}" for key in reached), None)

    def met_by(self, result: Mapping[str, Any]) -> str | None:
        """Why to stop, if there is a reason."""
        if reason := self.reached_by(result):
            return reason
        values = numbers(result)
        self._seen |= values.keys()
        for key in self.goals.keys() - self._seen:
            if not key.startswith(_LATE_GROUPS):
                raise ConfigError(f"No result has the stop key {key!r}. {suggest(key, values)}")
            say_once(f"No result has had the stop key {key!r} so far.")
        return "the plan reported done" if result.get("done") else None


def _as_goal(key: str, value: Any) -> float:
    try:
        if not isinstance(value, bool) and not math.isnan(float(value)):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ConfigError(f"The stop key {key!r} needs a number, not {value!r}.")
