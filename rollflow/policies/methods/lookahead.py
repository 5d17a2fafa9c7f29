"""Acting by one step of lookahead with a learned forward model (Kohler and Platt 2022)."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollflow.batches import SampleBatch
from rollflow.core.errors import ConfigError
from rollflow.core.nests import Nest
from rollflow.core.settings import NonNegative, Section, Size
from rollflow.envs.spaces import ACTION_MASK
from rollflow.learning.hyper import pure
from rollflow.learning.statistics import TD_ERROR, LossAndStatistics
from rollflow.learning.weight_groups import WeightGroup
from rollflow.losses.values import huber
from rollflow.models import features
from rollflow.models.layers import Weights, vector_network
from rollflow.policies.exploration import EpsilonGreedy
from rollflow.policies.methods.dqn import DQNPolicy
from rollflow.policies.methods.dynamics import FORWARD, GridDynamics, dynamics_for
from rollflow.policies.off_policy import bootstrapped, weighted_mean
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor

_STATE_VALUE = "state_value"


class LookaheadPolicyConfig(Section):
    num_candidates: Size = 10
    """How many of the actions with the best Q are looked at."""
    forward_lr: NonNegative = 3e-3
    """The forward model's learning rate. `lr` is that of V and Q."""
    weight_decay: NonNegative = 1e-5
    """That share of each weight is added to its gradient."""


@pure
def lookahead_loss(
    policy: Any, model: Any, dist_class: Any, batch: Mapping[str, Any]
) -> LossAndStatistics:
    """Returns the sum of the losses of Q, V, the reward and the forward model, and statistics.

    V of a state includes the reward for arriving there, so it is learned on next states. Q learns
    from the same target, since its own maximum over many rarely tried actions diverges.
    """
    weights, next_obs = policy.tensors(), batch[SampleBatch.NEXT_OBS]
    before, after = policy.state_of(batch[SampleBatch.OBS]), policy.state_of(next_obs)
    actions = ops.one_hot(policy.action_indices(batch), policy.num_outputs)
    predicted, forward_losses = policy.dynamics.predictions_and_losses(
        weights, before, actions, after, batch
    )
    choosing = None if policy.config["double_q"] else policy.target_tensors()
    next_q = policy.q_of(*policy.next_outputs(model, batch, choosing))
    ahead = policy.values_ahead(policy.target_tensors(), after, next_q)
    best = ops.max_last(ahead)
    targets = bootstrapped(
        batch, policy.config["gamma"], ops.where(features.is_legal(best), best, 0.0)
    )
    heads = [policy.heads(weights, state) for state in (after, ops.stop_gradient(predicted))]
    rewards, q = batch[SampleBatch.REWARDS], policy.q_of(*policy.outputs(model, batch))
    losses = {
        "q_value_loss": weighted_mean(batch, huber(ops.sum_last(q * actions) - targets)),
        "state_value_loss": weighted_mean(batch, sum(huber(h[:, 0] - targets) for h in heads)),
        "reward_loss": weighted_mean(batch, sum(huber(h[:, 1] - rewards) for h in heads)),
        "forward_loss": weighted_mean(batch, forward_losses),
    }
    return sum(losses.values()), {**losses, TD_ERROR: heads[0][:, 0] - targets}


class LookaheadPolicy(DQNPolicy):
    """DQN with a forward model. Of the best actions by Q, it takes the one with the best next V."""

    config_sections = (*DQNPolicy.config_sections, LookaheadPolicyConfig)
    hyper_keys = ("forward_lr",)
    loss = lookahead_loss

    @classmethod
    def get_default_config(cls) -> dict[str, Any]:
        own = {"gamma": 0.95, "grad_clip": None, "double_q": False, "dueling": False}
        return super().get_default_config() | own

    def add_parts(self, rng: np.random.Generator) -> None:
        layout, hiddens = self.observation_layout, self.config["model"]["fcnet_hiddens"]
        if self.config["n_step"] != 1:
            raise ConfigError("The forward model learns single steps, so 'n_step' must be 1.")
        if self.atoms or self.config["noisy"] or self.model_runner.recurrence:
            raise ConfigError(
                "The lookahead agent takes neither 'num_atoms', 'noisy' nor a memory."
            )
        seen = [i for i, path in enumerate(layout.paths) if path[:1] != (ACTION_MASK,)]
        self._leaf = seen[0]
        self.dynamics = dynamics_for([layout.leaves[i] for i in seen], self.num_outputs, hiddens)
        if (
            isinstance(self.dynamics, GridDynamics)
            and self.config["observation_filter"] != "NoFilter"
        ):
            raise ConfigError("A grid's cells are classes, so leave out 'observation_filter'.")
        self.heads = vector_network(_STATE_VALUE, self.dynamics.size, 2, hiddens)
        self._of_q = tuple(self.backend.weights.shapes(self.model))
        added = self.dynamics.initial_weights(rng) | self.heads.initial_weights(rng)
        added[f"{_STATE_VALUE}.head.weight"] *= 0.01
        self.add_weights(added)
        super().add_parts(rng)

    def weight_groups(self) -> Sequence[WeightGroup]:
        shared = {key: self.config[key] for key in ("grad_clip", "weight_decay")}
        return [
            WeightGroup("forward", (f"{FORWARD}.",), "forward_lr", **shared),
            WeightGroup(_STATE_VALUE, (f"{_STATE_VALUE}.",), **shared),
            WeightGroup("q", self._of_q, grad_clamp=1.0, **shared),
        ]

    def state_of(self, obs: Nest) -> Tensor:
        """Returns normalised observations as the forward model takes them."""
        return self.dynamics.encoded(self.observation_layout.flatten(obs)[self._leaf])

    def values_ahead(self, weights: Weights, states: Tensor, q: Tensor) -> Tensor:
        """Returns V of where each candidate action leads, and a very low number for the rest."""
        count, actions = min(self.config["num_candidates"], self.num_outputs), self.num_outputs
        candidates, left = [], q
        for _ in range(count):
            legal = ops.to_float(features.is_legal(ops.max_last(left)))
            candidates.append(ops.one_hot(ops.argmax(left), actions) * legal[:, None])
            left = features.without(left, candidates[-1] > 0)
        repeated = ops.reshape(ops.concat([states] * count), (-1, self.dynamics.size))
        taken = ops.reshape(ops.concat(candidates), (-1, actions))
        predicted = self.dynamics.predict(weights, repeated, taken)
        values = ops.reshape(self.heads(weights, predicted)[:, 0], (-1, count))
        spread = sum(one * values[:, index, None] for index, one in enumerate(candidates))
        return features.without(spread, sum(candidates) < 0.5)

    def tensor_actor(self, explore: bool) -> None:
        """It looks ahead in NumPy."""

    @property
    def takes_tensors(self) -> bool:
        return False

    def make_exploration(self) -> EpsilonGreedy:
        runner = self.model_runner
        weights = (
            self.model.arrays() if runner.is_default else self.backend.to_arrays(self.tensors())
        )

        def score(obs: Nest, q: np.ndarray) -> np.ndarray:
            return self.values_ahead(weights, self.state_of(runner.normalize(obs)), q)

        return EpsilonGreedy(self, self.epsilon, score)

    def greedy_outputs(self, obs: Nest, inputs: Tensor, values: Any) -> dict[str, Nest]:
        ahead = self.values_ahead(self.tensors(), self.state_of(obs), inputs)
        chosen = {SampleBatch.ACTIONS: ops.argmax(ahead) + self._first_action}
        return super().greedy_outputs(obs, inputs, values) | chosen

    def derived_columns(self, batch: SampleBatch) -> dict[str, np.ndarray]:
        next_obs = self.observation_layout.flatten(batch[SampleBatch.NEXT_OBS])[self._leaf]
        return self.dynamics.columns(next_obs)
