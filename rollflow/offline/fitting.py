"""Turning a logged trajectory into the batch that a policy would have sampled."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rollflow.batches import SampleBatch
from rollflow.batches.columns import concat_columns, non_finite_rows, take_rows
from rollflow.core.errors import ConfigError
from rollflow.core.nests import Nest, map_leaves
from rollflow.core.notices import warn_once
from rollflow.distributions.continuous import SquashedGaussian
from rollflow.envs.spaces import SpaceLayout
from rollflow.envs.vector import Leaves
from rollflow.models import features
from rollflow.offline.trajectories import Trajectory
from rollflow.policies import Policy
from rollflow.policies.action_scaling import ActionScaling

_ROWS_AT_A_TIME = 256


class UnknownUnits(ConfigError):
    """Logged actions may be normalised or not. It is a matter of settings, not of damage."""


def in_spaces(policy: Policy, trajectory: Trajectory, normalized: bool | None) -> SampleBatch:
    """Returns the rows, checked against the policy's spaces, with actions as a batch holds them.

    `normalized` is the setting `actions_in_input_normalized`. Raises `ValueError` for a misfit.
    """
    rows, layout = trajectory.rows.copy(shallow=True), policy.action_layout
    for name in (SampleBatch.OBS, SampleBatch.NEXT_OBS):
        rows[name] = policy.observation_layout.unflatten(
            _fitted(policy.observation_layout, rows[name])
        )
    if not np.isfinite(rows[SampleBatch.REWARDS].astype(np.float32)).all():
        raise ValueError("a reward is not finite")
    actions, to_bounds = _fitted(layout, rows[SampleBatch.ACTIONS]), ActionScaling(layout, True)
    if normalized is None and trajectory.may_be_normalized is None and not to_bounds.is_identity:
        raise UnknownUnits(
            f"RLlib wrote {trajectory.origin}, so its actions span -1 to 1 unless that run had "
            "turned 'normalize_actions' off. Set 'actions_in_input_normalized' to say which."
        )
    stretch = 0.0
    if normalized and trajectory.may_be_normalized is not False:
        actions, stretch = list(to_bounds.rescaled(actions)), _log_stretch(to_bounds)
    if SampleBatch.ACTION_LOGP in rows:
        rows[SampleBatch.ACTION_LOGP] = (
            rows[SampleBatch.ACTION_LOGP] - stretch + log_stretch(policy)
        )
    elif not all(map(np.allclose, actions, layout.clipped(actions))):
        warn_once("Some logged actions are outside the action space's bounds. Check their units.")
    rows[SampleBatch.ACTIONS] = layout.unflatten(policy.action_scaling.unscaled(actions))
    return rows


def log_stretch(policy: Policy) -> float:
    """Returns by how much a policy's `action_logp` exceeds that in the environment's units."""
    kind = getattr(policy, "dist_class", None)
    kind = getattr(kind, "func", kind)
    is_squashed = isinstance(kind, type) and issubclass(kind, SquashedGaussian)
    return _log_stretch(
        ActionScaling(policy.action_layout, True) if is_squashed else policy.action_scaling
    )


def _log_stretch(scaling: ActionScaling) -> float:
    return sum(float(np.log(affine[1]).sum()) for affine in scaling.maps if affine)


def _fitted(layout: SpaceLayout, column: Nest) -> Leaves:
    if isinstance(column, np.ndarray) and (layout.nested or column.shape[1:] != layout.kinds[0][0]):
        given = _unflattened(layout, column.reshape(len(column), -1))
    else:
        given = [
            _at(column, path, name) for path, name in zip(layout.paths, layout.names, strict=True)
        ]
    fitted = layout.cast(given, copy=False)
    layout.check_categories(fitted, binary=True)
    for name, leaf in zip(layout.names, fitted, strict=True):
        if len(non_finite_rows(leaf)):
            raise ValueError(f"{name} holds a NaN or an infinity")
    return fitted


def _at(column: Any, path: tuple[Any, ...], name: str) -> Any:
    try:
        for key in path:
            column = column[str(key) if isinstance(column, Mapping) and key not in column else key]
    except (KeyError, IndexError, TypeError):
        raise ValueError(f"it has no {name}") from None
    return column


def _unflattened(layout: SpaceLayout, flat: np.ndarray) -> Leaves:
    """Undoes RLlib's preprocessing: leaves are joined in a row, with one-hot categories or not."""
    plain = [math.prod(leaf.shape) for leaf in layout.leaves]
    one_hot = list(map(features.vector_size, layout.leaves))
    if flat.shape[1] not in (sum(plain), sum(one_hot)):
        raise ValueError(f"a row has {flat.shape[1]} numbers, which does not fit {layout.space}")
    sizes = plain if flat.shape[1] == sum(plain) else one_hot
    parts = []
    for leaf, part in zip(layout.leaves, np.split(flat, np.cumsum(sizes[:-1]), 1), strict=True):
        if sizes is one_hot and isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
            choices = np.split(part, np.cumsum(features.choice_sizes(SpaceLayout(leaf))[:-1]), 1)
            if not all(((one == 1).sum(1) == 1).all() for one in choices):
                raise ValueError(f"a row is not the one-hot form of {leaf}")
            part = np.stack([one.argmax(1) for one in choices], 1) + np.ravel(leaf.start)
        parts.append(part.reshape(len(flat), *leaf.shape))
    return parts


def policy_columns(policy: Policy, rows: SampleBatch) -> tuple[Nest, dict[str, Nest]]:
    """Returns the policy's likeliest actions, and the extras of taking the logged ones instead.

    With a memory, `state_in` and `state_out` have every row's state.
    """
    state = [np.asarray(part)[None] for part in policy.get_initial_state()]
    size, each, states = 1 if state else _ROWS_AT_A_TIME, [], [tuple(x[0] for x in state)]
    given = {
        name: rows[name] for name in (SampleBatch.OBS, SampleBatch.ACTIONS, SampleBatch.REWARDS)
    }
    for start in range(0, rows.count, size):
        obs, actions, rewards = take_rows(given, slice(start, start + size)).values()
        own, after, extras = policy.compute_raw_actions(
            map_leaves(np.copy, obs), state or None, False
        )
        after, extras = policy.with_actions(actions, after, extras)
        each.append(map_leaves(np.array, (own, extras)))
        if state:
            state = policy.state_with_rewards(after, rewards)
            states.append(tuple(part[0] for part in state))
    likeliest, columns = concat_columns(each)
    if state:
        every = np.fromiter(states, object)
        columns |= {
            SampleBatch.STATE_IN: every[:-1].copy(),
            SampleBatch.STATE_OUT: every[1:].copy(),
        }
    return likeliest, columns
