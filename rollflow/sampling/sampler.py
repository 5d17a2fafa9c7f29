"""Steps all of a worker's environments with one policy call a step."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollflow.batches import SampleBatch
from rollflow.batches.columns import non_finite_rows
from rollflow.core import interruption
from rollflow.core.errors import NonFiniteError
from rollflow.core.nests import Nest, map_leaves
from rollflow.core.seeding import derive_seed
from rollflow.core.settings import Config
from rollflow.envs.snapshots import CannotResume
from rollflow.envs.spaces import has_action_mask
from rollflow.envs.vector import Envs, Leaves
from rollflow.models.features import check_something_is_legal
from rollflow.policies import Policy
from rollflow.policies.acting import FragmentActor
from rollflow.policies.gradient_policy import GradientPolicy
from rollflow.sampling.episodes import EpisodeTracker
from rollflow.sampling.extras import Extras
from rollflow.sampling.fragment import Fragment
from rollflow.sampling.observer import EpisodeObserver
from rollflow.sampling.recurrent_state import RecurrentState


class Sampler:
    def __init__(
        self,
        envs: Envs,
        length: int,
        config: Config,
        seed: int | None,
        worker_index: int,
        observer: EpisodeObserver | None,
        restart_count: int = 0,
    ) -> None:
        self.envs = envs
        self.observer = observer
        envs.copies_infos = observer is not None
        self.length = length
        self.episodes = EpisodeTracker(envs.num_envs, worker_index, restart_count)
        self._config = config
        self._seed = self._next_seed = seed
        self._worker_index = worker_index
        self._floats = [i for i, s in enumerate(envs.observations.leaves) if s.dtype.kind == "f"]
        self._env_ids = np.indices((envs.num_envs, length), np.int32)[0]
        self._worker_ids = np.full_like(self._env_ids, worker_index)
        self._obs: Leaves | None = None
        self._discounted_returns = np.zeros(envs.num_envs)
        self._previous: dict[str, Nest] = {}
        self._memory: list[np.ndarray] | None = None

    def sample(self, policy: Policy) -> SampleBatch:
        """`length` steps of every environment. After an error, all start new episodes."""
        obs = self._reset() if self._obs is None else self._obs
        self._obs = None
        envs, fragment = self.envs, Fragment(self.envs, self.length)
        keeps_infos = bool(policy.summed_infos) or self._wants(SampleBatch.INFOS)
        envs.copies_infos |= keeps_infos
        infos = np.empty(fragment.shape, object) if keeps_infos else None
        observer, actor = self.observer, policy.fragment_actor(self._config["explore"])
        recall = None
        if policy.get_initial_state():
            whole = self._config["batch_mode"] == "complete_episodes"
            steps_so_far = self.episodes.current_lengths() if whole else None
            recall = RecurrentState(policy, self._memory, fragment.shape, steps_so_far)
            actor = FragmentActor(recall.actor(self._config["explore"]), lambda _: {})
        is_scripted = not isinstance(policy, GradientPolicy)
        for step in range(self.length):
            if interruption.requested.is_set():
                raise interruption.CutShort
            fragment.store_obs(step, obs)
            actions, extras = actor.step(envs.observations.unflatten(obs))
            chosen = fragment.store_choice(step, actions, extras)
            if is_scripted:
                envs.actions.check_choices(chosen)
            rescaled = policy.action_scaling.rescaled(chosen)
            steps = envs.step(envs.actions.clipped(rescaled), observer is None)
            fragment.store_outcome(step, steps)
            if recall is not None:
                recall.observe(steps, fragment.rewards[:, step])
            if observer is not None:
                observer.after_step(
                    envs.actions.clipped(rescaled), steps, fragment.rewards[:, step]
                )
                envs.reset_ended(steps)
                observer.after_resets(steps)
            obs = steps.obs
            # Checked on every step, so that a simulator is never sent a NaN action in return.
            for index in self._floats:
                if np.count_nonzero(np.isfinite(obs[index])) < obs[index].size:
                    self._check_finite("The policy", envs.actions.names, chosen)
                    self._check_finite("The environment", envs.observations.names, obs)
            if infos is not None:
                infos[:, step] = envs.infos_by_env(steps)
        extras = fragment.extras()
        if infos is not None:
            extras[SampleBatch.INFOS] = infos
        if recall is not None:
            extras |= recall.columns()
            self._memory = recall.state
        batch = self._as_batch(fragment, extras, obs, policy)
        if batch.count:
            batch.update(actor.finish(batch))
        self._obs = obs
        return batch

    def _wants(self, column: str) -> bool:
        return column in self._config["extra_columns"]

    def _reset(self) -> Leaves:
        seed, self._next_seed = self._next_seed, None
        self.episodes.abandon()
        self._previous, self._memory = {}, None
        obs = self.envs.reset(seed)
        self._check_finite("The environment", self.envs.observations.names, obs)
        if self.observer is not None:
            self.observer.start_all(self.episodes.current_ids(), obs)
        return obs

    def get_state(self) -> dict[str, Any]:
        """Without `obs`, no episode is under way."""
        return {
            "envs": self.envs.get_state(),
            "obs": self._obs and [leaf.copy() for leaf in self._obs],
            "episodes": self.episodes.get_state(),
            "observed": self.observer and self.observer.get_state(),
            "discounted_returns": self._discounted_returns,
            "previous": dict(self._previous),
            "memory": self._memory,
        }

    def set_state(self, state: Mapping[str, Any]) -> str | None:
        """Returns the reason, if episodes that were under way have to start afresh."""
        self.episodes.set_state(state["episodes"])
        self._obs, envs = None, state["envs"]
        # Not the first seed again, or the run would repeat its first episodes.
        episodes = int(state["episodes"]["numbers"].sum())
        self._next_seed = derive_seed(self._seed, "resumed", episodes) if episodes else self._seed
        if "discounted_returns" not in state:
            return "they now have one agent"
        if len(state["discounted_returns"]) != self.envs.num_envs:
            return "their number has changed"
        self._discounted_returns = state["discounted_returns"]
        if not isinstance(envs, dict):
            return envs
        try:
            self.envs.set_state(envs)
        except CannotResume as reason:
            return str(reason) if state["obs"] else None
        if not state["obs"]:
            return None
        if self.observer is not None and not state["observed"]:
            return "callbacks now follow episodes from their start"
        if self.observer is not None:
            self.observer.set_state(state["observed"])
        self._obs, self._previous, self._next_seed = state["obs"], dict(state["previous"]), None
        self._memory = state.get("memory")
        return None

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

    def _as_batch(
        self, fragment: Fragment, extras: Extras, next_obs: Leaves, policy: Policy
    ) -> SampleBatch:
        observations, shape = self.envs.observations, fragment.shape
        dones = fragment.terminateds | fragment.truncateds
        ends = dones.copy()
        ends[:, -1] = True
        final_obs = fragment.final_obs(next_obs)
        self._check_finite("The policy", self.envs.actions.names, fragment.actions)
        self._check_finite("The environment", [SampleBatch.REWARDS], [fragment.rewards])
        ending_envs = np.nonzero(ends & fragment.valid)[0]
        self._check_finite("The environment", observations.names, final_obs, ending_envs)
        observations.check_categories(fragment.obs)
        observations.check_categories(final_obs)
        self.envs.actions.check_choices(fragment.actions)
        custom = self.observer.take_custom_metrics() if self.observer else None
        grids = {
            SampleBatch.OBS: observations.unflatten(fragment.obs),
            SampleBatch.ACTIONS: self.envs.actions.unflatten(fragment.actions),
            SampleBatch.REWARDS: self._rewards_to_learn_from(fragment, policy),
            SampleBatch.TERMINATEDS: fragment.terminateds,
            SampleBatch.TRUNCATEDS: fragment.truncateds,
            SampleBatch.DONES: dones,
            SampleBatch.SEGMENT_END: ends,
            SampleBatch.EPS_ID: self.episodes.advance(
                fragment.rewards, dones, fragment.valid, custom
            ),
            SampleBatch.ENV_ID: self._env_ids.copy(),
            SampleBatch.WORKER_INDEX: self._worker_ids.copy(),
            SampleBatch.WEIGHTS_VERSION: np.full(shape, policy.weights_version),
            **extras,
        }
        for column in (SampleBatch.ACTIONS, SampleBatch.REWARDS):
            if self._wants(f"prev_{column}") and f"prev_{column}" not in grids:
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
