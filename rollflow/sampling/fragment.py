"""The arrays that one call of the sampler fills, as [envs, steps, ...]."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollflow.core.nests import Nest, map_leaves
from rollflow.envs.spaces import SpaceLayout
from rollflow.envs.vector import Envs, Leaves, Steps
from rollflow.sampling.extras import Extras, copied_extras, joined_extras


class Fragment:
    def __init__(self, envs: Envs, length: int) -> None:
        self._envs = envs
        self.shape = shape = (envs.num_envs, length)
        self.obs = envs.observations.empty(*shape)
        self.actions = envs.actions.empty(*shape)
        self.rewards = np.empty(shape)
        self.terminateds = np.zeros(shape, bool)
        self.truncateds = np.zeros(shape, bool)
        self.valid = np.ones(shape, bool)
        self._extras: list[Extras] = []
        self._last_obs: dict[tuple[int, int], Leaves] = {}

    def store_obs(self, step: int, obs: Leaves) -> None:
        for index, column in enumerate(self.obs):
            column[:, step] = obs[index]

    def store_choice(self, step: int, actions: Nest, extras: Mapping[str, Nest]) -> Leaves:
        """Stores what the policy returned, and gives the actions back in the space's types."""
        chosen = cast_actions(self._envs.actions, actions, self.shape[0])
        self._extras.append(copied_extras(extras, self.shape[0]))
        for index, column in enumerate(self.actions):
            column[:, step] = chosen[index]
        return chosen

    def extras(self) -> Extras:
        return joined_extras(self._extras, _by_env_and_step)

    def store_outcome(self, step: int, steps: Steps) -> None:
        try:
            self.rewards[:, step] = steps.rewards
        except (TypeError, ValueError):
            self.rewards[:, step] = [as_reward(reward) for reward in steps.rewards]
        if steps.last_obs:
            self.terminateds[:, step] = steps.terminateds
            self.truncateds[:, step] = steps.truncateds
            for env, obs in steps.last_obs.items():
                self._last_obs[env, step] = obs
        if steps.resets is not None:
            self.valid[:, step] = ~steps.resets

    def final_obs(self, current: Leaves) -> Leaves:
        """The observation after each segment, in row order. `current` follows the last step."""
        after, last = dict(self._last_obs), self.shape[1] - 1
        for env in np.flatnonzero(self.valid[:, last]).tolist():
            after.setdefault((env, last), [leaf[env : env + 1] for leaf in current])
        rows = [[leaf[:0] for leaf in current], *(after[place] for place in sorted(after))]
        return [np.concatenate(parts) for parts in zip(*rows, strict=True)]

    def flattened(self, columns: dict[str, Nest]) -> dict[str, Nest]:
        """Rows in order of environment, then time, without those spent on a reset."""
        if self.valid.all():
            return map_leaves(lambda grid: grid.reshape(self.valid.size, *grid.shape[2:]), columns)
        return map_leaves(lambda grid: grid[self.valid], columns)


def _by_env_and_step(steps: Sequence[np.ndarray]) -> np.ndarray:
    return np.ascontiguousarray(np.array(steps).swapaxes(0, 1))  # Faster than np.stack.


def cast_actions(layout: SpaceLayout, actions: Nest, rows: int) -> Leaves:
    """A policy's actions in the space's dtypes, which must hold them. They are not copied."""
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


def as_reward(reward: Any) -> float:
    if isinstance(reward, float | int):
        return float(reward)
    try:
        return float(np.asarray(reward).item())
    except (TypeError, ValueError):
        raise ValueError(f"The environment gave the reward {reward!r}, not a number.") from None
