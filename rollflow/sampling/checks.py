"""Checks of what policies and environments give a collector."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rollflow.batches import SampleBatch
from rollflow.batches.columns import non_finite_rows
from rollflow.core.errors import NonFiniteError, brief
from rollflow.core.nests import Nest
from rollflow.envs.spaces import SpaceLayout, has_action_mask
from rollflow.envs.vector import Leaves
from rollflow.models.features import check_something_is_legal
from rollflow.policies import GradientPolicy, Policy

IN_AN_ENVIRONMENT = "Raised by the environment"
"""How the note begins that an environment's error is given."""


def check_finite(
    source: str, names: Sequence[str], arrays: Leaves, place_of: Callable[[int], str]
) -> None:
    """Raises `NonFiniteError` for a NaN or an infinity. `place_of` says where a row came from."""
    for name, array in zip(names, arrays, strict=True):
        if len(rows := non_finite_rows(array)):
            raise NonFiniteError(
                f"{source} gave a NaN or an infinity in {name!r} ({place_of(rows[0])})."
            )


def step_context(episode_id: int, step: int, action: Any, info: Any) -> str:
    """Returns the words that tell a user at which step of an environment something went wrong."""
    return f"step {step} of episode {episode_id}, action {brief(action)}, last info {brief(info)}"


def check_legal(observations: SpaceLayout, actions: SpaceLayout, extras: Mapping) -> None:
    """Raises if an action mask left some row without a legal action."""
    if SampleBatch.ACTION_DIST_INPUTS in extras and has_action_mask(observations.space):
        check_something_is_legal(extras[SampleBatch.ACTION_DIST_INPUTS], actions)


def is_scripted(policy: Policy) -> bool:
    """Returns whether the policy has no model, so that its actions are checked at every step."""
    return not isinstance(policy, GradientPolicy)


def cast_actions(layout: SpaceLayout, actions: Nest, rows: int) -> Leaves:
    """Returns a policy's actions in the space's dtypes, copying only those of another dtype."""
    chosen = layout.flatten(actions)
    for index, (shape, dtype) in enumerate(layout.kinds):
        part = chosen[index]
        if type(part) is np.ndarray and part.dtype == dtype and part.shape == (rows, *shape):
            continue
        if (given := np.shape(part)) != (rows, *shape):
            raise ValueError(
                f"compute_actions gave {layout.names[index]} of shape {given}, but "
                f"{rows} observations need {(rows, *shape)}."
            )
        chosen[index] = layout.cast_leaf(index, part)
    return chosen
