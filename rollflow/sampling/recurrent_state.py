"""Carrying a policy's state through each environment's episodes, and storing it for learning."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rollflow.batches import SampleBatch
from rollflow.core.nests import Nest
from rollflow.envs.vector import Steps
from rollflow.policies import Policy


def state_at(state: Sequence[np.ndarray], row: int) -> tuple[np.ndarray, ...]:
    return tuple(np.array(part[row]) for part in state)


class RecurrentState:
    """For one fragment. A sequence begins with it, with each episode, and after `max_seq_len`.

    Fragments that will be joined into whole episodes give each episode's `steps_so_far`. Their
    sequences run on from one fragment into the next.
    """

    def __init__(
        self,
        policy: Policy,
        state: list[np.ndarray] | None,
        shape: tuple[int, int],
        steps_so_far: np.ndarray | None = None,
    ) -> None:
        self._policy = policy
        self._initial = [np.asarray(part) for part in policy.get_initial_state()]
        fresh = [part[None].repeat(shape[0], 0) for part in self._initial]
        self.state = state if state and _shapes(state) == _shapes(fresh) else fresh
        self._longest = policy.config["model"]["max_seq_len"]
        self._next_start = np.zeros(shape[0], np.int64)
        self._step, self._last = 0, shape[1] - 1
        if steps_so_far is not None:
            self._next_start, self._last = -steps_so_far % self._longest, -1
        self._before, self._after = np.full(shape, None), np.full(shape, None)

    def actor(self, explore: bool) -> Callable[[Nest], Any]:
        def step(obs: Nest) -> tuple[Nest, dict[str, Any]]:
            for env in (self._next_start == self._step).nonzero()[0]:
                self._before[env, self._step] = state_at(self.state, env)
                self._next_start[env] += self._longest
            actions, self.state, extras = self._policy.compute_raw_actions(obs, self.state, explore)
            return actions, extras

        return step

    def observe(self, steps: Steps, rewards: np.ndarray) -> None:
        rewards = np.nan_to_num(rewards)  # The sampler names a NaN, when the fragment ends.
        state = self.state = self._policy.state_with_rewards(self.state, rewards)
        ended = list(steps.last_obs)
        for env in range(len(rewards)) if self._step == self._last else ended:
            if not steps.terminateds[env]:  # Its value is bootstrapped from here.
                self._after[env, self._step] = state_at(state, env)
        self._step += 1
        if ended := ended + ([] if steps.resets is None else steps.resets.nonzero()[0].tolist()):
            self.state = [np.array(part) for part in state]
            for part, initial in zip(self.state, self._initial, strict=True):
                part[ended] = initial
            self._next_start[ended] = self._step

    def columns(self) -> dict[str, np.ndarray]:
        return {SampleBatch.STATE_IN: self._before, SampleBatch.STATE_OUT: self._after}


def _shapes(state: Sequence[np.ndarray]) -> list[tuple[int, ...]]:
    return [np.shape(part) for part in state]
