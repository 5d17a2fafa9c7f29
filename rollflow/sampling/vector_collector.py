"""Collecting rows from environments with one agent each, with one policy call a step."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rollflow.batches import SampleBatch
from rollflow.core.arrays import Array, as_type, to_numpy
from rollflow.core.errors import brief
from rollflow.core.nests import Nest, map_leaves
from rollflow.envs.vector import Envs, Leaves, Steps
from rollflow.policies import Policy
from rollflow.sampling.checks import (
    IN_AN_ENVIRONMENT,
    check_finite,
    check_legal,
    is_scripted,
    step_context,
)
from rollflow.sampling.columns import (
    ENV_REWARDS,
    complete_policy_columns,
    wanted_previous,
    wants_infos,
)
from rollflow.sampling.episode_tracker import EpisodeTracker
from rollflow.sampling.fragment import Fragment
from rollflow.sampling.observer import EpisodeObserver
from rollflow.sampling.postprocessing import Owners
from rollflow.sampling.recurrent_state import RecurrentState
from rollflow.sampling.rewards import clipped_rewards
from rollflow.sampling.whole_episodes import LONG_EPISODE, check_unfinished_fit, split_finished


class VectorCollector:
    """Steps all environments together, and stores each fragment in a preallocated grid."""

    is_idle = False

    def __init__(
        self, envs: Envs, worker: Any, episodes: EpisodeTracker, follows_episodes: bool, length: int
    ) -> None:
        self._envs, self._worker, self._episodes = envs, worker, episodes
        self.observer = EpisodeObserver(envs, worker) if follows_episodes else None
        envs.copies_infos = follows_episodes
        self._env_ids = np.indices((envs.num_envs, length), np.int32)[0]
        self._worker_ids = np.full_like(self._env_ids, worker.worker_index)
        self._floats = [i for i, s in enumerate(envs.observations.leaves) if s.dtype.kind == "f"]
        self._returns = np.zeros(envs.num_envs)
        """Each environment's discounted return, which runs on from one episode into the next."""
        self.clear()

    def clear(self) -> None:
        """Drops the episodes under way."""
        self._obs: Leaves = []
        self._memory: list[np.ndarray] | None = None
        self._previous: dict[str, Nest] = {}
        self._held: list[SampleBatch] = []
        self._last_steps: Steps | None = None

    @property
    def is_running(self) -> bool:
        return bool(self._obs)

    def reset(self, seed: int | None) -> None:
        """Starts an episode in each environment."""
        try:
            self._obs = self._envs.reset(seed)
        except Exception as error:
            where = self._place(self._envs.stepping or 0)
            error.add_note(f"{IN_AN_ENVIRONMENT} ({where}, at its first reset)")
            raise
        check_finite("The environment", self._envs.observations.names, self._obs, self._place)
        if self.observer is not None:
            self.observer.start_all(self._episodes.current_ids(), self._obs)

    def collect(self, step_numbers: Iterable[int]) -> None:
        """Samples a fragment, and holds its rows for `take_rows`."""
        envs, obs, observer = self._envs, self._obs, self.observer
        policy, config = self._worker.get_policy(), self._worker.config
        fragment = Fragment(envs, self._env_ids.shape, wants_infos(policy, config))
        actor, recurrent = policy.action_sampler(config["explore"]), None
        if policy.get_initial_state():
            whole = config["batch_mode"] == "complete_episodes"
            lengths = self._episodes.current_lengths() if whole else None
            recurrent = RecurrentState(policy, config["explore"], self._memory, fragment, lengths)
        act, scripted = (recurrent or actor).step, is_scripted(policy)
        for step in step_numbers:
            fragment.store_obs(step, obs)
            chosen = fragment.store_actions(step, *act(envs.observations.unflatten(obs)))
            if scripted:
                envs.actions.check_categories(chosen, binary=True)
            rescaled = policy.action_scaling.rescaled(chosen)
            sent = envs.actions.clipped(rescaled)
            try:
                steps = self._last_steps = envs.step(sent, observer is None)
            except Exception as error:
                where = self._step_place(fragment, step, sent, envs.stepping)
                error.add_note(f"{IN_AN_ENVIRONMENT} ({where})")
                raise
            fragment.store_outcome(step, steps)
            rewards = fragment.rewards[:, step]
            # On every step, so that a simulator is never sent a NaN action in return.
            is_sound = math.isfinite(rewards.dot(rewards))
            for index in self._floats:
                is_sound &= np.count_nonzero(np.isfinite(steps.obs[index])) == steps.obs[index].size
            if not is_sound:
                place = functools.partial(self._step_place, fragment, step, sent)
                check_finite("The policy", envs.actions.names, chosen, place)
                names = *envs.observations.names, SampleBatch.REWARDS
                check_finite("The environment", names, [*steps.obs, rewards], place)
            if recurrent is not None:
                recurrent.observe(steps)
            if observer is not None:
                observer.observe(envs.actions.clipped(rescaled), steps, rewards)
            obs = steps.obs
        self._obs, self._memory = obs, recurrent.state if recurrent else None
        self._held.append(self._as_batch(fragment, policy, None if recurrent else actor))

    def _place(self, env: int) -> str:
        return f"worker {self._worker.worker_index}, environment {env}"

    def _step_place(self, fragment: Fragment, step: int, actions: Leaves, env: int | None) -> str:
        """Describes a fragment's step in one environment, or with None in all of a vector's."""
        dones, valid = fragment.ends.columns()[SampleBatch.DONES], fragment.ends.valid
        last, envs = self._last_steps, self._envs
        infos = envs.infos_by_env(last) if last else [None] * envs.num_envs
        indices = range(envs.num_envs) if env is None else [env]
        at = [self._episodes.position(i, dones[i, :step], valid[i, :step]) for i in indices]
        if env is not None:
            context = step_context(*at[0], envs.actions.row(actions, env), infos[env])
            return f"{self._place(env)}, {context}"
        episodes, steps = map(brief, map(list, zip(*at, strict=True)))
        return (
            f"worker {self._worker.worker_index}, a vector at steps {steps} of episodes "
            f"{episodes}, actions {brief(envs.actions.unflatten(actions))}, "
            f"last infos {brief(infos)}"
        )

    def _as_batch(self, fragment: Fragment, policy: Policy, actor: Any) -> SampleBatch:
        observations, actions, ends = self._envs.observations, self._envs.actions, fragment.ends
        final_envs, final_obs = ends.final_obs(self._obs)
        check_finite("The policy", actions.names, fragment.actions, self._place)
        check_finite(
            "The environment", observations.names, final_obs, lambda i: self._place(final_envs[i])
        )
        observations.check_categories(final_obs)
        acted = {
            SampleBatch.OBS: observations.unflatten(fragment.obs),
            SampleBatch.ACTIONS: actions.unflatten(fragment.actions),
        }
        columns = fragment.rows(acted | fragment.extras())
        check_legal(observations, actions, columns)
        complete_policy_columns(columns, policy, actor, observations, actions)

        grids = ends.columns()
        dones = grids[SampleBatch.DONES]
        metrics = self.observer.take_custom_metrics() if self.observer else None
        ids = self._episodes.advance(fragment.rewards, dones, ends.valid, metrics)
        grids |= {
            SampleBatch.EPS_ID: ids,
            SampleBatch.REWARDS: self._learned_rewards(
                fragment.rewards, fragment.rewards, ends.valid
            ),
            SampleBatch.ENV_ID: self._env_ids.copy(),
            SampleBatch.WORKER_INDEX: self._worker_ids.copy(),
        }
        if ENV_REWARDS in self._worker.config["extra_columns"]:
            grids[ENV_REWARDS] = fragment.rewards
        for name in wanted_previous(self._worker.config, columns):
            grids[f"prev_{name}"] = self._delayed(name, (acted | grids)[name], dones | ~ends.valid)
        columns |= fragment.rows(grids)
        batch = SampleBatch(columns, final_obs=observations.unflatten(final_obs))
        if not ends.unseen:
            return batch
        is_kept = np.ones_like(ends.valid)
        is_kept[*zip(*ends.unseen, strict=True)] = False
        return batch.take(is_kept[ends.valid])

    def _learned_rewards(self, rewards: Array, on_host: np.ndarray, valid: np.ndarray) -> Array:
        """Clips and scales a grid of rewards, which `on_host` has too."""
        config, normalizers = self._worker.config, self._worker.get_policy().normalizers
        rewards = clipped_rewards(rewards, config)
        if normalizers.scales_rewards and valid.any():
            gamma, returns = self._worker.get_policy().config["gamma"], np.empty(valid.shape)
            for step, earned in enumerate(clipped_rewards(on_host, config).T):
                self._returns = np.where(
                    valid[:, step], gamma * self._returns + earned, self._returns
                )
                returns[:, step] = self._returns
            rewards = normalizers.scale_rewards(rewards, returns[valid])
        return as_type(rewards, "float32")

    def _delayed(self, name: str, column: Nest, is_last: np.ndarray) -> Nest:
        """Returns the grid one step late, with zeros at the start of each episode."""

        def within_episodes(grid: np.ndarray) -> np.ndarray:
            grid = grid.copy()
            grid[is_last] = 0
            return grid

        column = map_leaves(within_episodes, column)
        before = self._previous.get(name, map_leaves(lambda g: np.zeros_like(g[:, :1]), column))
        self._previous[name] = map_leaves(lambda grid: grid[:, -1:], column)
        return map_leaves(lambda b, grid: np.concatenate([b, grid[:, :-1]], 1), before, column)

    def check_memory(self) -> None:
        """Warns of a very long episode, and raises if the rows held back outgrow the memory."""
        lengths, latest = self._episodes.current_lengths(), self._held[-1]
        if lengths.max() >= LONG_EPISODE:
            check_unfinished_fit(int(lengths.sum()) * latest.size_bytes() // max(latest.count, 1))

    def take_rows(self, whole_episodes: bool) -> tuple[SampleBatch, Owners]:
        """Hands out the collected rows, or with `whole_episodes` those of finished episodes."""
        if whole_episodes:
            batch, unfinished = split_finished(self._held, self._episodes.current_ids())
            self._held = [unfinished]
        else:
            batch, self._held = self._held[-1], []
        episodes = self.observer.take_episodes() if self.observer else ()
        return batch, {(episode.episode_id, None): (episode, None) for episode in episodes}

    def get_state(self) -> dict[str, Any]:
        return {
            "obs": [to_numpy(leaf).copy() for leaf in self._obs],
            "observed": self.observer and self.observer.get_state(),
            "discounted_returns": self._returns.copy(),
            "previous": dict(self._previous),
            "memory": self._memory and [*map(to_numpy, self._memory)],
            "unfinished": list(self._held),
        }

    def set_state(self, state: Mapping[str, Any]) -> str | None:
        """Restores `state`. Returns the reason, if its episodes cannot go on."""
        self._returns = state["discounted_returns"]
        self._obs, self._memory = state["obs"], state.get("memory")
        self._previous, self._held = dict(state["previous"]), list(state["unfinished"])
        if self.observer is not None:
            if not state["observed"]:
                return "callbacks now follow episodes from their start"
            self.observer.set_state(state["observed"])
        return None
