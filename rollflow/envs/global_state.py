"""An environment's `state()`, as a part of the observations that only a critic reads."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollflow.core.errors import ConfigError
from rollflow.core.nests import Nest
from rollflow.envs.spaces import SpaceLayout, as_gymnasium_space

ENV_STATE = "state_for_critic"
OWN = "own_observation"
"""Beside the state, the key of an agent's observation if that is no dictionary itself."""


def state_space_of(env: Any) -> Space | str:
    """Returns the space of the `state()` of an environment that was reset, or why it has none."""
    try:
        state = env.state()
        space = getattr(env, "state_space", None)
        if space is not None:
            return as_gymnasium_space(space)
        return spaces.Box(-np.inf, np.inf, np.asarray(state, np.float32).shape)
    except Exception as error:  # It matters only to a run that needs the state.
        return f"{type(getattr(env, 'unwrapped', env)).__name__} gave {error!r}"


def needed(state_space: Space | str) -> Space:
    """Returns a result of `state_space_of`, or raises if that is no space."""
    if isinstance(state_space, str):
        raise ConfigError(
            "'critic_sees_state' needs an environment with many agents whose state() returns an "
            f"array, or a value of its state_space, but {state_space}."
        )
    return state_space


def has_state(space: Any) -> bool:
    """Returns whether an observation space has room for the state."""
    return isinstance(space, spaces.Dict) and ENV_STATE in space.spaces


def with_state(space: Any, state_space: Space) -> Space:
    """Adds room for the state to an observation space."""
    own = space.spaces if isinstance(space, spaces.Dict) else {OWN: space}
    return spaces.Dict({**own, ENV_STATE: state_space})


def without_state(space: Any) -> Any:
    """Undoes `with_state`. Any other space passes through."""
    if not has_state(space):
        return space
    own = {key: part for key, part in space.spaces.items() if key != ENV_STATE}
    return own[OWN] if own.keys() == {OWN} else spaces.Dict(own)


def beside_state(obs: Any, state: Any) -> dict[str, Any]:
    """Returns an agent's observation and the state as a value of `with_state`'s space."""
    return {**(obs if isinstance(obs, Mapping) else {OWN: obs}), ENV_STATE: state}


def with_blank_state(obs: Nest, space: Any, rows: int | None = None) -> Nest:
    """Completes observations that lack the state, since no action depends on it.

    `rows` is their number, or None for a single one.
    """
    if isinstance(obs, Mapping) and ENV_STATE in obs:
        return obs
    layout = SpaceLayout(space[ENV_STATE])
    blank = layout.empty(rows or 1)
    for array, leaf in zip(blank, layout.leaves, strict=True):
        array[...] = getattr(leaf, "start", 0)
    return beside_state(obs, layout.row(blank, 0) if rows is None else layout.unflatten(blank))
