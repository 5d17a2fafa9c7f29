"""The criteria that stop a run."""

import difflib
import math
from collections.abc import Mapping
from typing import Any

from rollflow.core.errors import ConfigError, brief, suggest
from rollflow.core.notices import warn_once
from rollflow.results.files import flattened, numbers, reached_goal
from rollflow.training.result_keys import awaited_groups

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
# Which keys lie under these depends on the plan and the loss, so the results decide.
_OPEN_GROUPS = (
    "info/learner/",
    "info/cost/",
    "info/curiosity/",
    "info/training_step",
    "timers/",
    "evaluation/",
    "latest_evaluation/",
    "policy_reward_mean/",
)
# These may first turn up at any time, like a user's own keys.
_LATE_GROUPS = (
    "custom_metrics/",
    "evaluation/custom_metrics/",
    "latest_evaluation/custom_metrics/",
)
# These turn up when learning starts.
_LEARNING_GROUPS = ("info/", "timers/")
_RESULTS_TO_WAIT = 100


class StopCriteria:
    """Met when any result key reaches its value. A key that can never come is refused."""

    def __init__(
        self, criteria: Mapping[str, Any], has_own_keys: bool, kind: str = "stop key"
    ) -> None:
        """`has_own_keys` says that a user's trainer or callbacks may add any key to a result."""
        self.goals = {key: _as_goal(key, value) for key, value in flattened(criteria).items()}
        self._has_own_keys, self._kind = has_own_keys, kind
        self._seen: set[str] = set()
        self._results = 0
        for key in self.goals:
            known = key in _STANDARD_KEYS or key.startswith(_OPEN_GROUPS + _LATE_GROUPS)
            if not known and not has_own_keys:
                # Today's RLlib says "return", and nests the key.
                meant = key.removeprefix("env_runners/").replace("return", "reward")
                raise ConfigError(f"Unknown {kind} {key!r}. {suggest(meant, _STANDARD_KEYS)}")

    def reached_by(self, result: Mapping[str, Any]) -> str | None:
        """Returns a description of a goal that this result has reached, or None."""
        key = reached_goal(self.goals, result)
        return key and f"{key} reached {self.goals[key]:,.10g}"

    def met_by(self, result: Mapping[str, Any], trained: list[str]) -> str | None:
        """Returns the reason to stop, or None. `trained` are the ids of the policies that learn."""
        if reason := self.reached_by(result):
            return reason
        self._seen |= numbers(result).keys()
        self._results += 1
        for key in self.goals.keys() - self._seen:
            if not self._may_come(key, awaited_groups(result, trained)):
                raise ConfigError(
                    f"No result has the {self._kind} {key!r}. {suggest(key, self._seen)}"
                )
            warn_once(f"No result has had the {self._kind} {key!r} so far.")
        return "the plan reported done" if result.get("done") else None

    def _may_come(self, key: str, awaited: tuple[str, ...]) -> bool:
        if key.startswith(awaited):
            return True
        has_learned = any(seen.startswith("info/learner/") for seen in self._seen)
        if not key.startswith(_LATE_GROUPS if has_learned else _LATE_GROUPS + _LEARNING_GROUPS):
            is_misspelt = difflib.get_close_matches(key, _STANDARD_KEYS, cutoff=0.85)
            if is_misspelt or not self._has_own_keys:
                return False
        # Only a run that nothing else can stop would wait for ever.
        return self._results < _RESULTS_TO_WAIT or not self._seen.isdisjoint(self.goals)


def _as_goal(key: str, value: Any) -> float:
    try:
        if not isinstance(value, bool) and not math.isnan(float(value)):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ConfigError(f"The stop key {key!r} needs a number, not {brief(value)}.")
