"""The columns that both collectors fill in the same way."""

from collections.abc import Container
from typing import Any

import numpy as np

from rollflow.batches import SampleBatch
from rollflow.core.nests import Nest
from rollflow.core.settings import Config
from rollflow.envs.spaces import SpaceLayout
from rollflow.policies import Policy

ENV_REWARDS = "env_rewards"
"""The rewards before any clipping or scaling."""


def complete_policy_columns(
    columns: dict[str, Nest],
    policy: Policy,
    actor: Any,
    observations: SpaceLayout,
    actions: SpaceLayout,
) -> None:
    """Checks a fragment's observations and actions, and adds what depends on the weights.

    It must run before the weights change. `actor` is None if it did not choose the actions.
    """
    obs = observations.flatten(columns[SampleBatch.OBS])
    observations.check_categories(obs)
    actions.check_categories(actions.flatten(columns[SampleBatch.ACTIONS]), binary=True)
    columns[SampleBatch.WEIGHTS_VERSION] = np.full(len(obs[0]), policy.weights_version)
    if len(obs[0]):
        if actor is not None:
            columns.update(actor.finish(columns))
        policy.normalizers.record_observations(columns[SampleBatch.OBS])


def wants_infos(policy: Policy, config: Config) -> bool:
    """Returns whether this policy's batches have an `infos` column."""
    return bool(policy.summed_infos) or SampleBatch.INFOS in config["extra_columns"]


def wanted_previous(config: Config, present: Container[str]) -> list[str]:
    """Returns the columns whose `prev_*` version is asked for, and is not `present` already."""
    missing = [name for name in config["extra_columns"] if name not in present]
    return [name for name in ("actions", "rewards") if f"prev_{name}" in missing]
