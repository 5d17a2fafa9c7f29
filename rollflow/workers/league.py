"""The league: how a run's policies differ from those that its config lists."""

import copy
import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from rollflow.core.settings import merged
from rollflow.learning.placement import ON_THE_CPU
from rollflow.offline.config import DataConfig
from rollflow.policies import Policy
from rollflow.policies.policy import for_acting
from rollflow.workers.policy_setup import WORKER_WIDE_KEYS
from rollflow.workers.policy_specs import PolicySpec

RUN_KEYS = {"env", "multiagent", "evaluation_config", "checkpoint_trust"}
"""The keys in a policy's config that are the run's. They may hold secrets, and name any code."""
RUN_KEYS |= {
    "env_config",
    "callbacks",
    "init_checkpoint",
    "run_folder",
    *DataConfig.fields_by_key(),
}
_OF_A_WORKER = {*RUN_KEYS, *WORKER_WIDE_KEYS, *ON_THE_CPU, "seed", "explore", "worker_index"}


def acting_spec(
    policy_class: type, spaces: tuple[Any, Any], config: Mapping[str, Any]
) -> PolicySpec:
    """Returns the spec with which any worker makes a copy of a policy that has this config."""
    return PolicySpec(
        policy_class, *spaces, {k: config[k] for k in config if k not in _OF_A_WORKER}
    )


@dataclasses.dataclass(frozen=True, eq=False)
class PolicyCopy:
    """All that a policy acts by, as data: its spec, and its state without the optimizer."""

    spec: PolicySpec
    state: dict[str, Any]
    source: str | None = None
    """The id of the policy that it was taken from."""

    @classmethod
    def of(cls, policy: Policy, source: str | None = None) -> "PolicyCopy":
        with policy.lock:
            state = copy.deepcopy(for_acting(policy.get_state()))
        spaces = policy.observation_space, policy.action_space
        spec = acting_spec(type(policy), spaces, merged(policy.config, {}))
        return cls(spec, state | {"pending_moments": {}}, source)

    @cached_property
    def in_object_store(self) -> Any:
        """A reference, with which an actor fetches it when it needs it."""
        import ray

        return ray.put(dataclasses.replace(self))


class League(NamedTuple):
    """The changes that a run has made to its policies. None stands for the config's value."""

    added: Mapping[str, PolicySpec] = {}
    """The added policies that are not frozen."""
    snapshots: Mapping[str, Any] = {}
    """The frozen ones, each as a `PolicyCopy` or a reference to one."""
    removed: tuple[str, ...] = ()
    """Those of the config's policies that have been removed."""
    policy_mapping_fn: Any = None
    policies_to_train: tuple[str, ...] | None = None

    @property
    def is_changed(self) -> bool:
        return any(self[:3]) or any(setting is not None for setting in self[3:])


def for_actors(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns fields of a `League` with references in place of the snapshots."""
    if "snapshots" not in changes:
        return dict(changes)
    stored = {name: one.in_object_store for name, one in changes["snapshots"].items()}
    return {**changes, "snapshots": stored}
