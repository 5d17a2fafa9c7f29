"""Collecting rows from a vector environment, on its device if it is made of tensors."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from rollflow.batches import SampleBatch
from rollflow.core.arrays import like, namespace, to_numpy
from rollflow.core.nests import Nest, map_leaves
from rollflow.core.notices import warn_once
from rollflow.envs.spaces import has_action_mask
from rollflow.envs.vector import NativeEnvs
from rollflow.models.features import check_something_is_legal, choice_sizes, masked_logits
from rollflow.policies import Policy
from rollflow.policies.acting import TensorActor
from rollflow.sampling.checks import check_finite, step_context
from rollflow.sampling.columns import wants_infos
from rollflow.sampling.episode_ends import end_columns
from rollflow.sampling.recurrent_state import sequence_starts, state_to_go_on_from, states_at
from rollflow.sampling.vector_collector import VectorCollector


class TensorCollector(VectorCollector):
    """Has the backend's `Rollout` sample whole fragments where it can, and else goes step by step.

    A policy that learns on GPUs then gets batches of tensors, and any other gets NumPy's.
    """

    _envs: NativeEnvs
    _rollout: Any = None

    def collect(self, step_numbers: Iterable[int]) -> None:
        envs, policy = self._envs, self._worker.get_policy()
        if envs.device is None or (actor := self._actor_for(policy)) is None:
            self._obs = [to_numpy(leaf) for leaf in self._obs]
            super().collect(step_numbers)
            return
        if self._rollout is None or not self._rollout.serves(actor):
            self._rollout = policy.backend.Rollout(envs, actor, self._obs, self._env_ids.shape[1])
        state = state_to_go_on_from(self._memory, actor.initial_state, envs.num_envs)
        grids, outcomes, self._obs, state = self._rollout.run(actor, self._obs, state, step_numbers)
        self._memory = state or None
        grids = grids if policy.takes_tensors else map_leaves(to_numpy, grids)
        self._held.append(self._batch_of(grids, outcomes, policy))

    def _actor_for(self, policy: Policy) -> TensorActor | None:
        """Returns None to go step by step in NumPy, with a notice where that is slower."""
        envs = self._envs
        if envs.device == "cpu" and not (envs.is_pure or policy.takes_tensors):
            return None
        actor = policy.tensor_actor(self._worker.config["explore"])
        if (reason := self._why_step_by_step(policy, actor)) is None:
            return actor
        if envs.device != "cpu" or policy.takes_tensors or self.observer is None:
            warn_once(
                f"Each step of the environment goes through NumPy, which is slower: {reason}."
            )
        return None

    def _why_step_by_step(self, policy: Policy, actor: TensorActor | None) -> str | None:
        config = self._worker.config
        if self.observer is not None:
            return "an evaluation, a callback or postprocessing by trajectory follows each episode"
        if actor is None:
            return "the policy is not on PyTorch, or has its own way of acting"
        if config["batch_mode"] == "complete_episodes":
            return "'batch_mode' asks for whole episodes"
        if config["extra_columns"] or wants_infos(policy, config):
            return "batches keep infos or other 'extra_columns'"
        if str(actor.device) != self._envs.device:
            key = "num_gpus_per_worker" if self._worker.worker_index else "num_gpus"
            return f"it is on {self._envs.device}, and by {key!r} the policy is on {actor.device}"
        return self._envs.needs_the_host

    def _batch_of(self, grids: dict[str, Nest], outcomes: Any, policy: Policy) -> SampleBatch:
        dones = outcomes.terminateds | outcomes.truncateds
        valid = self._envs.steps_with_rows(dones)
        if (faults := outcomes.faults & valid).any():
            self._raise_for_the_first(faults, grids, dones, valid)
        if outcomes.lacks_last_obs.any():
            self._envs.conventions.check_may_lack_last_obs()
        flags = grids[SampleBatch.TERMINATEDS], grids[SampleBatch.TRUNCATEDS]
        ids = like(self._episodes.advance(outcomes.rewards, dones, valid, None), flags[0])
        xp, rewards = namespace(ids), grids[SampleBatch.REWARDS]
        zeros = xp.zeros_like(ids, dtype=xp.int32)
        grids |= end_columns(*flags, -1) | {
            SampleBatch.REWARDS: self._learned_rewards(rewards, outcomes.rewards, valid),
            SampleBatch.EPS_ID: ids,
            SampleBatch.ENV_ID: zeros + like(self._env_ids[:, :1], ids),
            SampleBatch.WORKER_INDEX: zeros + self._worker.worker_index,
            SampleBatch.WEIGHTS_VERSION: xp.full_like(ids, policy.weights_version),
        }
        states = [grids.pop(name, None) for name in (SampleBatch.STATE_IN, SampleBatch.STATE_OUT)]
        batch = SampleBatch(map_leaves(lambda x: x.reshape(dones.size, *x.shape[2:]), grids))
        unseen = outcomes.lacks_last_obs & ~outcomes.terminateds
        if states[0]:
            starts = sequence_starts(dones | ~valid, policy.config["model"]["max_seq_len"])
            ends = dones | np.roll(unseen, -1, 1)
            ends[:, -1] = True
            batch[SampleBatch.STATE_IN] = states_at(states[0], starts)
            batch[SampleBatch.STATE_OUT] = states_at(states[1], ends & ~outcomes.terminateds)
        if not (is_kept := valid & ~unseen).all():
            batch = batch.take(is_kept.ravel())
        if batch.count:
            policy.normalizers.record_observations(batch[SampleBatch.OBS])
        return batch

    def _raise_for_the_first(
        self, faults: np.ndarray, grids: dict[str, Nest], dones: np.ndarray, valid: np.ndarray
    ) -> None:
        """Checks the earliest faulty step on the host, since later faults may follow from it."""
        step, env = np.argwhere(faults.T)[0].tolist()
        row = map_leaves(lambda grid: to_numpy(grid[env, step : step + 1]), grids)
        observations, actions = self._envs.observations, self._envs.actions
        at = self._episodes.position(env, dones[env, :step], valid[env, :step])
        action = actions.row(actions.flatten(row[SampleBatch.ACTIONS]), 0)
        place = f"{self._place(env)}, {step_context(*at, action, None)}"
        for source, layout, name in (
            ("The environment", observations, SampleBatch.OBS),
            ("The policy", actions, SampleBatch.ACTIONS),
            ("The environment", observations, SampleBatch.NEXT_OBS),
        ):
            check_finite(source, layout.names, layout.flatten(row[name]), lambda _: place)
            layout.check_categories(layout.flatten(row[name]))
        if has_action_mask(observations.space):
            logits = np.zeros((1, sum(choice_sizes(actions))), np.float32)
            check_something_is_legal(masked_logits(logits, row[SampleBatch.OBS]), actions)
        rewards = [row[SampleBatch.REWARDS]]
        check_finite("The environment", [SampleBatch.REWARDS], rewards, lambda _: place)
