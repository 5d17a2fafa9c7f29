"""Starting a policy from a checkpoint's weights, where their shapes fit."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rollflow.core.errors import ConfigError
from rollflow.core.nests import Arrays
from rollflow.core.notices import warn_once
from rollflow.core.trust import Trust
from rollflow.envs.global_state import OWN
from rollflow.models.normalizers import PREFIX, RETURNS
from rollflow.policies import Policy
from rollflow.training.checkpoints.files import CheckpointFiles, read_checkpoint
from rollflow.training.checkpoints.policies import saved_policy, saved_weights, scales_actions_alike


def fitting_start(
    policy: Policy, policy_id: str, checkpoint: Any, source_id: str | None
) -> tuple[Arrays, list[str]]:
    """Returns the policy's weights with a saved policy's in their place, and the names of the rest.

    It reads only arrays and JSON, so the checkpoint need not be trusted.
    """

    def read(files: CheckpointFiles) -> tuple[Any, Arrays, list[str]]:
        ids = list(files.manifest["policies"])
        name = source_id or (ids[0] if len(ids) == 1 else policy_id)
        wrappers = files.part("config").get("normalizers")
        return saved_policy(files, name).data, saved_weights(files, name), wrappers

    described, saved, wrappers = read_checkpoint(checkpoint, Trust(), read)
    own = policy.get_weights()
    taken = _fitting(saved, own)
    if all(name.startswith(PREFIX) for name in taken):
        raise ConfigError(
            f"No weight in {checkpoint} has the name and shape of one of {policy_id!r}. Give this "
            "trainer the checkpoint's 'model'."
        )
    _check_mean_the_same(policy, described, saved, own)
    if wrappers:
        warn_once(f"The statistics of {' and '.join(wrappers)} are not taken from {checkpoint}.")
    fresh = [name for name in own if name not in taken]
    return own | taken, fresh


def _fitting(saved: Arrays, own: Arrays) -> Arrays:
    # With `critic_sees_state`, the filter of an agent's own observation has a longer name.
    alone, beside = f"{PREFIX}obs.", f"{PREFIX}obs.{OWN}."
    renamed = {name.replace(alone, beside): weight for name, weight in saved.items()}
    saved = (
        {name.replace(beside, alone): weight for name, weight in saved.items()} | renamed | saved
    )
    taken = {
        name: weight
        for name, weight in saved.items()
        if name in own and np.shape(own[name]) == weight.shape
    }
    # A filter's count is a scalar, which always fits, and would outweigh a fresh mean's data.
    misfits = {n.rpartition(".")[0] for n in own if n.startswith(PREFIX) and n not in taken}
    return {name: one for name, one in taken.items() if name.rpartition(".")[0] not in misfits}


def _has_a_filter(weights: Arrays) -> bool:
    return any(n.startswith(PREFIX) and not n.startswith(f"{PREFIX}{RETURNS}.") for n in weights)


def _check_mean_the_same(
    policy: Policy, described: Mapping[str, Any], saved: Arrays, own: Arrays
) -> None:
    """Refuses settings with which the saved weights would compute something else."""
    activation = described["config"]["model"].get("fcnet_activation")
    differing = {
        "observation_filter": _has_a_filter(saved) != _has_a_filter(own),
        "normalize_actions": not scales_actions_alike(policy, described),
        "model.fcnet_activation": activation != policy.config["model"]["fcnet_activation"],
    }
    for key in filter(differing.get, differing):
        raise ConfigError(
            f"The checkpoint's weights were trained with another {key!r}, so here they would "
            "compute something else. Set it as it was then."
        )
