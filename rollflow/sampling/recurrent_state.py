"""Carrying a policy's state through each environment's episodes, and storing it for learning."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rollflow.batches import SampleBatch
from rollflow.batches.columns import take_rows
from rollflow.core.arrays import Array, to_numpy
from rollflow.core.nests import Nest
from rollflow.envs.vector import Steps
from rollflow.policies import Policy
from rollflow.sampling.fragment import Fragment


def state_at(state: Sequence[np.ndarray], row: int) -> tuple[np.ndarray, ...]:
    """Returns a copy of one row of a batched state."""
    return tuple(np.array(part[row]) for part in state)


class RecurrentState:
    """Tracks each environment's recurrent state during a fragment, and acts with it.

    It stores the state at the start of each training sequence: at the start of the fragment and
    of each episode, and after `max_seq_len` steps. If fragments will be joined into whole
    episodes, pass each episode's `steps_so_far`, and sequences run on across fragments.
    """

    def __init__(
        self,
        policy: Policy,
        explore: bool,
        state: list[np.ndarray] | None,
        fragment: Fragment,
        steps_so_far: np.ndarray | None,
    ) -> None:
        self._policy, self._explore, self._rewards = policy, explore, fragment.rewards
        envs, length = fragment.shape
        self._initial = [np.asarray(part) for part in policy.get_initial_state()]
        self.state = [*map(to_numpy, state_to_go_on_from(state, self._initial, envs))]
        self._longest = policy.config["model"]["max_seq_len"]
        self._next_start = np.zeros(envs, np.int64)
        self._step, self._last = 0, length - 1
        if steps_so_far is not None:
            self._next_start, self._last = -steps_so_far % self._longest, -1
        self._before = fragment.objects[SampleBatch.STATE_IN] = np.full(fragment.shape, None)
        self._after = fragment.objects[SampleBatch.STATE_OUT] = np.full(fragment.shape, None)

    def step(self, obs: Nest) -> tuple[Nest, dict[str, Any]]:
        """Returns the policy's actions and extras, and advances the state."""
        for env in (self._next_start == self._step).nonzero()[0]:
            self._before[env, self._step] = state_at(self.state, env)
            self._next_start[env] += self._longest
        policy, self._acted_on = self._policy, self.state
        actions, self.state, extras = policy.compute_raw_actions(obs, self.state, self._explore)
        return actions, extras

    def observe(self, steps: Steps) -> None:
        """Adds the step's rewards to the state, and resets it where an episode has ended."""
        rewards = np.nan_to_num(self._rewards[:, self._step])  # A NaN is reported later.
        state = self.state = self._policy.state_with_rewards(self.state, rewards)
        ended = steps.ended
        for env in range(len(rewards)) if self._step == self._last else ended:
            if not steps.terminateds[env]:  # Its value is bootstrapped from here.
                self._after[env, self._step] = state_at(state, env)
        for env in steps.unseen if self._step else ():  # The row before becomes the last.
            self._after[env, self._step - 1] = state_at(self._acted_on, env)
        self._step += 1
        if ended := ended + ([] if steps.resets is None else steps.resets.nonzero()[0].tolist()):
            self.state = [np.array(part) for part in state]
            for part, initial in zip(self.state, self._initial, strict=True):
                part[ended] = initial
            self._next_start[ended] = self._step


def shapes_of(state: Sequence[np.ndarray]) -> list[tuple[int, ...]]:
    return [np.shape(part) for part in state]


def state_to_go_on_from(state: list[Array] | None, initial: Sequence[Any], envs: int) -> list[Any]:
    """Returns `state` if there is one that fits, and else the initial one for each environment."""
    if state and shapes_of(state) == [(envs, *shape) for shape in shapes_of(initial)]:
        return state
    return [part[None].repeat(envs, 0) for part in initial]


def states_at(grids: Sequence[Array], is_wanted: np.ndarray) -> np.ndarray:
    """Returns a column with a state in each wanted row, from grids of [envs, steps, ...]."""
    rows, column = np.flatnonzero(is_wanted), np.full(is_wanted.size, None)
    parts = take_rows([grid.reshape(is_wanted.size, *grid.shape[2:]) for grid in grids], rows)
    column[rows] = np.fromiter(zip(*parts, strict=True), object)
    return column


def sequence_starts(ends_episode: np.ndarray, longest: int) -> np.ndarray:
    """Returns where in a grid of [envs, steps] `RecurrentState` would begin a sequence."""
    steps = np.arange(ends_episode.shape[1])
    first_steps = np.maximum.accumulate(np.roll(ends_episode, 1, 1) * steps, 1)
    return (steps - first_steps) % longest == 0
