"""Adapters for environments with one agent: old Gym's interfaces, and action masks."""

import inspect
from typing import Any

import gymnasium
import numpy as np
import tree
from gymnasium import spaces

from rollflow.core.errors import ConfigError, NonFiniteError, describe
from rollflow.envs.spaces import ACTION_MASK, as_gymnasium_space


def check_is_env(env: Any, *needed: str) -> None:
    """Raises `ConfigError` if `env` lacks any of these attributes."""
    if missing := [name for name in needed if getattr(env, name, None) is None]:
        raise ConfigError(f"{describe(env)} is not an environment: it has no {', '.join(missing)}.")


def as_gymnasium_env(env: Any) -> gymnasium.Env:
    """Returns `env`, in an adapter if it has an interface of old Gym's."""
    check_is_env(env, "reset", "step", "observation_space", "action_space")
    if isinstance(env, gymnasium.Env) and _takes(env.reset, "seed"):
        return env
    return OldGymEnv(env)


def _takes(function: Any, name: str) -> bool:
    parameters = inspect.signature(function).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def seeded_reset(env: Any, seed: int | None) -> Any:
    """Resets `env` with `seed`, through `reset(seed=...)` or old Gym's `seed()`."""
    if seed is None:
        return env.reset()
    # Old wrappers pass any keyword on, so it is the innermost signature that counts.
    if all(_takes(layer.reset, "seed") for layer in (env, getattr(env, "unwrapped", env))):
        return env.reset(seed=seed)
    if hasattr(env, "seed"):
        env.seed(seed)
    return env.reset()


class OldGymEnv(gymnasium.Env):
    """Adapts any of old Gym's interfaces: four or five values from `step`, `seed()` or not."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.observation_space = as_gymnasium_space(env.observation_space)
        self.action_space = as_gymnasium_space(env.action_space)

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        result = seeded_reset(self.env, seed)
        return result if self._has_info(result) else (result, {})

    def _has_info(self, result: Any) -> bool:
        """Returns whether `reset` gave `(obs, info)`, and not an observation that is a pair."""
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            return False
        space = self.observation_space
        if isinstance(space, spaces.Tuple) and len(space) == 2:
            last = space[1]
            return not (isinstance(last, spaces.Dict) and last.keys() == result[1].keys())
        return True

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if len(result) != 4:
            return result
        obs, reward, done, info = result
        truncated = bool(done and info.get("TimeLimit.truncated", False))
        return obs, reward, bool(done) and not truncated, truncated, info


class WithActionMask(gymnasium.Wrapper):
    """Moves a mask from `info["action_mask"]`, or an `action_masks()` method, into the observation.

    The observation becomes `{"observations": ..., "action_mask": ...}`, where policies look for it.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        if isinstance(env, gymnasium.vector.VectorEnv):
            raise ConfigError(
                "WithActionMask wraps a single environment. Wrap each member of the vector "
                "environment, as make_vec's 'wrappers' does."
            )
        super().__init__(env)
        actions = env.action_space
        if (mask := mask_space(actions)) is None:
            raise ConfigError(f"Masks need Discrete or MultiDiscrete actions, not {actions}.")
        parts = {"observations": env.observation_space, ACTION_MASK: mask}
        self.observation_space = spaces.Dict(parts)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Resets the environment, and returns the observation with its mask, and the info."""
        obs, info = self.env.reset(seed=seed, options=options)
        return self._masked(obs, info), info

    def step(self, action: Any) -> Any:
        """Steps the environment, and adds the mask to its observation."""
        obs, reward, terminated, truncated, info = self.env.step(action)
        return self._masked(obs, info), reward, terminated, truncated, info

    def _masked(self, obs: Any, info: dict[str, Any]) -> dict[str, Any]:
        mask = info.get(ACTION_MASK)
        if mask is None:
            if not self.env.has_wrapper_attr("action_masks"):
                raise ConfigError(f"{self.env} gives no info['action_mask'] or action_masks().")
            mask = self.env.get_wrapper_attr("action_masks")()
        return {"observations": obs, ACTION_MASK: flat_mask(mask)}


def flat_mask(mask: Any) -> np.ndarray:
    """Returns a mask's parts end to end, with 1 for each positive entry."""
    if not isinstance(mask, np.ndarray) or mask.dtype == object:
        mask = np.concatenate([np.ravel(part) for part in tree.flatten(list(mask))])
    if mask.dtype.kind == "f" and np.isnan(mask).any():
        raise NonFiniteError(f"The environment gave a NaN in {ACTION_MASK!r}.")
    return (mask.ravel() > 0).astype(np.int8)


def mask_space(action_space: spaces.Space) -> spaces.Space | None:
    """Returns the space of masks for these actions, or None if they cannot be masked."""
    if isinstance(action_space, spaces.Discrete):
        return spaces.MultiBinary(int(action_space.n))
    if isinstance(action_space, spaces.MultiDiscrete):
        return spaces.MultiBinary(int(action_space.nvec.sum()))
    return None
