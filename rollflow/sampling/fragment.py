"""The preallocated arrays that hold one fragment, as [envs, steps, ...]."""

from collections.abc import Mapping, Sequence

import numpy as np

from rollflow.batches import SampleBatch
from rollflow.core.nests import Nest, map_leaves
from rollflow.envs.vector import Envs, Leaves, Steps
from rollflow.sampling.checks import cast_actions
from rollflow.sampling.episode_ends import EpisodeEnds
from rollflow.sampling.extras import Extras, copied_extras, joined_extras
from rollflow.sampling.rewards import as_reward


class Fragment:
    """Stores what happens at each step of every environment, and flattens it to rows."""

    def __init__(self, envs: Envs, shape: tuple[int, ...], keeps_infos: bool) -> None:
        self._envs = envs
        envs.copies_infos |= keeps_infos
        self.shape = shape
        self.obs = envs.observations.empty(*shape)
        self.actions = envs.actions.empty(*shape)
        self.rewards = np.empty(shape)
        self.ends = EpisodeEnds(shape)
        self.objects = {SampleBatch.INFOS: np.empty(shape, object)} if keeps_infos else {}
        """Grids of Python objects, by column: infos and recurrent states."""
        self._infos = self.objects.get(SampleBatch.INFOS)
        self._extras: list[Extras] = []

    def store_obs(self, step: int, obs: Leaves) -> None:
        for index, column in enumerate(self.obs):
            column[:, step] = obs[index]

    def store_actions(self, step: int, actions: Nest, extras: Mapping[str, Nest]) -> Leaves:
        """Stores what the policy returned, and gives the actions back in the space's dtypes."""
        chosen = cast_actions(self._envs.actions, actions, self.shape[0])
        self._extras.append(copied_extras(extras, self.shape[0]))
        for index, column in enumerate(self.actions):
            column[:, step] = chosen[index]
        return chosen

    def store_outcome(self, step: int, steps: Steps) -> None:
        try:
            self.rewards[:, step] = steps.rewards
        except (TypeError, ValueError):
            self.rewards[:, step] = [as_reward(reward) for reward in steps.rewards]
        if steps.ended:
            self.ends.store(step, steps)
        if steps.resets is not None:
            self.ends.valid[:, step] = ~steps.resets
        if self._infos is not None:
            self._infos[:, step] = self._envs.infos_by_env(steps)

    def extras(self) -> Extras:
        """Returns the grids of the policy's extra outputs, and those of `objects`."""
        return joined_extras(self._extras, _by_env_and_step) | self.objects

    def rows(self, grids: dict[str, Nest]) -> dict[str, Nest]:
        """Flattens grids by environment, then time, without the steps spent on a reset."""
        valid = self.ends.valid
        rows = map_leaves(lambda grid: grid.reshape((valid.size, *grid.shape[2:])), grids)
        if self._envs.loses_rows and not valid.all():
            kept = np.flatnonzero(valid)
            return map_leaves(lambda column: column.take(kept, 0), rows)
        return rows


def _by_env_and_step(steps: Sequence[np.ndarray]) -> np.ndarray:
    return np.ascontiguousarray(np.array(steps).swapaxes(0, 1))  # Faster than np.stack.
