"""Steps all of a worker's environments with one policy call a step."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rollflow.batches import SampleBatch
from rollflow.batches.columns import non_finite_rows
from rollflow.core.errors import NonFiniteError
from rollflow.core.nests import Nest, map_leaves
from rollflow.core.settings import Config
from rollflow.envs.spaces import has_action_mask
from rollflow.envs.vector import Envs, Leaves
from rollflow.policies import Policy
from rollflow.policies.features import check_something_is_legal
from rollflow.workers.episodes import EpisodeTracker
from rollflow.workers.fragment import Fragment


class Sampler:
    def __init__(
        self, envs: Envs, length: int, config: Config, seed: int | None, worker_index: int
    ) -> None:
        self.envs = envs
        self.length = length
        self.episodes = EpisodeTracker(envs.num_envs, worker_index)
        self._config = config
        self._seed = seed
        self._worker_index = worker_index
        self._floats = [i for i, s in enumerate(envs.observations.leaves) if s.dtype.kind == "f"]
        self._obs: Leaves | None = None
        self._discounted_returns = np.zeros(envs.num_envs)
        self._previous: dict[str, Nest] = {}

    def sample(self, policy: Policy) -> SampleBatch:
        """`length` steps of every environment. After an error, all start new episodes."""
        obs = self._reset() if self._obs is None else self._obs
        self._obs = None
        envs, fragment = self.envs, Fragment(self.envs, self.length)
        infos = np.empty(fragment.shape, object) if self._wants(SampleBatch.INFOS) else None
        for step in range(self.length):
            fragment.store_obs(step, obs)
            actions, _, extras = policy.compute_actions(envs.observations.unflatten(obs))
            chosen = fragment.store_choice(step, actions, extras)
            steps = envs.step(envs.actions.clipped(chosen))
            obs = steps.obs
            # Checked on every step, so that a simulator is never sent a NaN action in return.
            for index in self._floats:
                if not np.isfinite(obs[index]).all():
                    self._check_finite("The policy", envs.actions.names, chosen)
                    self._check_finite("The environment", envs.observations.names, obs)
            fragment.store_outcome(step, steps)
            if infos is not None:
                infos[:, step] = envs.infos_by_env(steps)
        if infos is not None:
            fragment.extras[SampleBatch.INFOS] = infos
        batch = self._as_batch(fragment, obs, policy)
        self._obs = obs
        return batch

    def _wants(self, column: str) -> bool:
        return column in self._config["extra_columns"]

    def _reset(self) -> Leaves:
        seed, self._seed = self._seed, None
        self.episodes.abandon()
        self._previous = {}
        obs = self.envs.reset(seed)
        self._check_finite("The environment", self.envs.observations.names, obs)
        return obs

    def _check_finite(
        self, source: str, names: Sequence[str], leaves: Leaves, env_ids: Any = None
    ) -> None:
        for name, leaf in zip(names, leaves, strict=True):
            if len(rows := non_finite_rows(leaf)):
                env = rows[0] if env_ids is None else env_ids[rows[0]]
                raise NonFiniteError(
                    f"{source} gave a NaN or an infinity in {name!r} "
                    f"(worker {self._worker_index}, environment {env})."
                )

    def _as_batch(self, fragment: Fragment, next_obs: Leaves, policy: Policy) -> SampleBatch:
        observations, shape = self.envs.observations, fragment.shape
        dones = fragment.terminateds | fragment.truncateds
        ends = dones.copy()
        ends[:, -1] = True
        final_obs = fragment.final_obs(next_obs)
        self._check_finite("The policy", self.envs.actions.names, fragment.actions)
        self._check_finite("The environment", [SampleBatch.REWARDS], [fragment.rewards])
        ending_envs = np.nonzero(ends & fragment.valid)[0]
        self._check_finite("The environment", observations.names, final_obs, ending_envs)
        grids = {
            SampleBatch.OBS: observations.unflatten(fragment.obs),
            SampleBatch.ACTIONS: self.envs.actions.unflatten(fragment.actions),
            SampleBatch.REWARDS: self._rewards_to_learn_from(fragment, policy),
            SampleBatch.TERMINATEDS: fragment.terminateds,
            SampleBatch.TRUNCATEDS: fragment.truncateds,
            SampleBatch.DONES: dones,
            SampleBatch.SEGMENT_END: ends,
            SampleBatch.EPS_ID: self.episodes.advance(fragment.rewards, dones, fragment.valid),
            SampleBatch.ENV_ID: np.indices(shape, np.int32)[0],
            SampleBatch.WORKER_INDEX: np.full(shape, self._worker_index, np.int32),
            SampleBatch.WEIGHTS_VERSION: np.full(shape, policy.weights_version),
            **fragment.extras,
        }
        for column in (SampleBatch.ACTIONS, SampleBatch.REWARDS):
            if self._wants(f"prev_{column}"):
                grids[f"prev_{column}"] = self._delayed(
                    column, grids[column], dones | ~fragment.valid
                )
        batch = SampleBatch(fragment.flattened(grids), final_obs=observations.unflatten(final_obs))
        if has_action_mask(observations.space) and SampleBatch.ACTION_DIST_INPUTS in batch:
            check_something_is_legal(batch[SampleBatch.ACTION_DIST_INPUTS], self.envs.actions)
        if batch.count:
            policy.normalizers.record_observations(batch[SampleBatch.OBS])
        return batch

    def _rewards_to_learn_from(self, fragment: Fragment, policy: Policy) -> np.ndarray:
        rewards, clip = fragment.rewards, self._config["clip_rewards"]
        if clip:
            rewards = np.sign(rewards) if clip is True else rewards.clip(-clip, clip)
        if policy.normalizers.scales_rewards and fragment.valid.any():
            returns, running = np.empty_like(rewards), self._discounted_returns
            for step, valid in enumerate(fragment.valid.T):
                running = np.where(
                    valid, policy.config["gamma"] * running + rewards[:, step], running
                )
                returns[:, step] = running
            self._discounted_returns = running
            rewards = policy.normalizers.scale_rewards(rewards, returns[fragment.valid])
        return rewards.astype(np.float32)

    def _delayed(self, name: str, column: Nest, leads_nowhere: np.ndarray) -> Nest:
        """The column one step late, with zeros at the start of each episode."""

        def within_episodes(grid: np.ndarray) -> np.ndarray:
            grid = grid.copy()
            grid[leads_nowhere] = 0
            return grid

        column = map_leaves(within_episodes, column)
        before = self._previous.get(name, map_leaves(lambda g: np.zeros_like(g[:, :1]), column))
        self._previous[name] = map_leaves(lambda grid: grid[:, -1:], column)
        return map_leaves(lambda b, grid: np.concatenate([b, grid[:, :-1]], 1), before, column)


class WholeEpisodes:
    """Samples until enough rows belong to finished episodes, and keeps the rest for next time."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._unfinished: list[SampleBatch] = []

    def sample(self, policy: Policy) -> SampleBatch:
        envs = self._sampler.envs.num_envs
        parts, self._unfinished = self._unfinished, []
        open_rows, finished_rows = np.zeros(envs, np.int64), 0
        for part in parts:
            open_rows += np.bincount(part[SampleBatch.ENV_ID], minlength=envs)
        while finished_rows < envs * self._sampler.length:
            parts.append(part := self._sampler.sample(policy))
            env_ids, closed = part[SampleBatch.ENV_ID], _in_finished_episode(part)
            closing = np.unique(env_ids[closed])
            finished_rows += closed.sum() + open_rows[closing].sum()
            open_rows[closing] = 0
            open_rows += np.bincount(env_ids[~closed], minlength=envs)
        pool = SampleBatch.concat_samples(parts)
        order = np.argsort(pool[SampleBatch.ENV_ID], kind="stable")
        closed = _in_finished_episode(pool)[order]
        self._unfinished = [pool.take(order[~closed])]
        batch = pool.take(order[closed])
        ends = batch[SampleBatch.DONES]
        final_obs = batch.next_obs_at(np.flatnonzero(ends))
        return SampleBatch({**batch, SampleBatch.SEGMENT_END: ends.copy()}, final_obs=final_obs)


def _in_finished_episode(batch: SampleBatch) -> np.ndarray:
    episodes = batch[SampleBatch.EPS_ID]
    return np.isin(episodes, episodes[batch[SampleBatch.DONES]])
