"""Changes to a running trainer's settings: noticing them, and refusing the impossible ones."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

from rollflow.core.errors import ConfigError
from rollflow.core.settings import Config, changed_keys, is_same, merged
from rollflow.workers import RolloutWorker
from rollflow.workers.league import League
from rollflow.workers.policy_edits import plain_settings
from rollflow.workers.policy_specs import read_multiagent

_MISSING = object()


class AssignmentTracker:
    """Detects assignments to a trainer's config, its local worker and its policies' configs."""

    def __init__(self, config: dict[str, Any], worker: RolloutWorker) -> None:
        self.plan_config = config
        """The dictionary that the plan reads, even if `trainer.config` is replaced."""
        self.applied = merged(config, {})
        """A copy of the config as the workers have it."""
        self._worker = worker
        self._multiagent = self._worker_settings()
        self._policy_settings = {name: plain_settings(p) for name, p in worker.policy_map.items()}
        self._scalars = {
            (name, key): policy.config[key]
            for name, policy in worker.policy_map.items()
            for key in policy.hyper
            if key in policy.config
        }

    def policy_edits(self, leaving_out: Collection[str]) -> dict[str, dict[str, Any]]:
        """Returns the plain values that have been assigned to each policy's own config."""
        return {
            name: {
                key: value
                for key, value in plain_settings(policy).items()
                if value != self._policy_settings[name].get(key)
                and key not in (*leaving_out, *policy.hyper)
            }
            for name, policy in self._worker.policy_map.items()
            if name in self._policy_settings
        }

    def _worker_settings(self) -> dict[str, Any]:
        return {
            "policy_mapping_fn": self._worker.policy_mapping_fn,
            "policies_to_train": list(self._worker.policies_to_train),
        }

    def take(self, config: dict[str, Any]) -> dict[str, Any]:
        """Undoes the assignments and returns them by top-level key, for the caller to apply."""
        self._check_policies()
        keys = changed_keys(self.applied, config)
        assigned = {key: config.pop(key, _MISSING) for key in keys}
        config.update(merged({key: self.applied[key] for key in keys if key in self.applied}, {}))
        now = self._worker_settings()
        # Once a run has changed its league, such assignments are changes of that.
        for key in () if self._worker.league.is_changed else changed_keys(self._multiagent, now):
            setattr(self._worker, key, merged(self._multiagent, {})[key])
            multiagent = assigned.get("multiagent", self.applied["multiagent"])
            assigned["multiagent"] = {**(multiagent or {}), key: now[key]}
        for key, value in assigned.items():
            if value is _MISSING:
                raise ConfigError(f"A running trainer's key {key!r} cannot be removed.")
        return assigned

    def _check_policies(self) -> None:
        for (name, key), value in self._scalars.items():
            if (policy := self._worker.policy_map.get(name)) is None:
                continue
            if (given := policy.config.get(key)) not in (value, policy.hyper.value(key)):
                policy.config[key] = value
                raise ConfigError(
                    f"Policy {name!r} had {given!r} assigned to its config[{key!r}], which it no "
                    f"longer reads. Set the trainer's config, or the policy's hyper[{key!r}]."
                )
            self._scalars[name, key] = given


def is_read_while_building(execution_plan: Any, key: str) -> bool:
    """Whether the plan function's own body names the key, and so reads it only once."""
    code = getattr(inspect.unwrap(execution_plan), "__code__", None)
    return code is not None and key in code.co_consts and not code.co_flags & inspect.CO_GENERATOR


def check_can_change(old: Config, new: Config, changes: Config) -> None:
    """Raises if a running trainer cannot go from `old` to `new`, which is `old` with `changes`."""
    if new["normalize_actions"] != old["normalize_actions"]:
        raise ConfigError(
            "'normalize_actions' says what the weights' outputs mean, so it cannot change "
            "during a run."
        )
    before, after = (read_multiagent(config)["policies"] for config in (old, new))
    listed = (changes.get("multiagent") or {}).get("policies")
    if isinstance(listed, Mapping) and listed and is_same(before, after):
        after = listed  # Merging would undo the only change that was meant: one fewer.
    if before.keys() != after.keys():
        raise ConfigError(
            f"A running trainer cannot go from the policies {sorted(before)} to {sorted(after)}. "
            "Call add_policy or remove_policy."
        )


def yielding_to(league: League, old: Config, new: Config) -> League:
    """Returns the league without those of its settings that a new config has changed."""
    keys = changed_keys(read_multiagent(old), read_multiagent(new))
    return league._replace(**{key: None for key in keys if key in League._fields})  # type: ignore[arg-type]


def check_plan_is_kept(unsaved: Collection[str]) -> None:
    """Raises if rebuilding the plan would lose an operator's state."""
    for notice in unsaved:
        if "has no get_state" in notice:
            raise ConfigError(
                f"A new config builds the plan again, and {notice.partition('. It starts')[0]}. "
                "Give it those, or set resumable = True on it if it may start afresh."
            )
