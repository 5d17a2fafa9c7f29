"""The arrays that one call of the sampler fills, as [envs, steps, ...]."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rollflow.core.nests import Nest, is_nested, map_leaves
from rollflow.envs.vector import Envs, Leaves, Steps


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
        self.extras: dict[str, Nest] = {}
        self._last_obs: dict[tuple[int, int], Leaves] = {}

    def store_obs(self, step: int, obs: Leaves) -> None:
        for index, column in enumerate(self.obs):
            column[:, step] = obs[index]

    def store_choice(self, step: int, actions: Nest, extras: Mapping[str, Nest]) -> Leaves:
        """Stores what the policy returned, and gives the actions back in the space's types."""
        action_leaves = self._envs.actions.flatten(actions)
        if step == 0:
            self._check_actions(action_leaves)
            self.extras = {name: self._room_for(name, value) for name, value in extras.items()}
        for name, column in self.extras.items():
            if is_nested(column):
                map_leaves(lambda c, leaf: np.copyto(c[:, step], leaf), column, extras[name])
            else:
                column[:, step] = extras[name]
        if len(action_leaves) == 1:
            self.actions[0][:, step] = action_leaves[0]
            return [self.actions[0][:, step]]
        for column, leaf in zip(self.actions, action_leaves, strict=True):
            column[:, step] = leaf
        return [column[:, step] for column in self.actions]

    def _check_actions(self, leaves: list[Any]) -> None:
        for name, column, leaf in zip(self._envs.actions.names, self.actions, leaves, strict=True):
            if np.shape(leaf) != column[:, 0].shape:
                raise ValueError(
                    f"compute_actions gave {name} of shape {np.shape(leaf)}, but "
                    f"{len(column)} observations need {column[:, 0].shape}."
                )

    def _room_for(self, name: str, value: Nest) -> Nest:
        def room(leaf: Any) -> np.ndarray:
            leaf = np.asarray(leaf)
            if leaf.shape[:1] != self.shape[:1]:
                raise ValueError(
                    f"compute_actions gave the extra {name!r} with shape {leaf.shape}, "
                    f"but it needs a row for each of {self.shape[0]} observations."
                )
            return np.empty((*self.shape, *leaf.shape[1:]), leaf.dtype)

        return room(value) if isinstance(value, list) else map_leaves(room, value)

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


def as_reward(reward: Any) -> float:
    if isinstance(reward, float | int):
        return float(reward)
    try:
        return float(np.asarray(reward).item())
    except (TypeError, ValueError):
        raise ValueError(f"The environment gave the reward {reward!r}, not a number.") from None
