"""The policies of DQN, R2D2, DDPG, SAC, CQL and MARWIL, with RLlib's keys and networks."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollflow import policies
from rollflow.algorithms.td3 import TD3Policy
from rollflow.batches import SampleBatch
from rollflow.core.nests import Nest, map_leaves
from rollflow.core.settings import Config, merged
from rollflow.learning.hyper import pure
from rollflow.learning.statistics import TD_ERROR, LossAndStatistics
from rollflow.losses.values import huber
from rollflow.models.network import Network
from rollflow.policies.exploration import (
    EpsilonGreedy,
    Exploration,
    GaussianNoise,
    OrnsteinUhlenbeckNoise,
    RandomWarmUp,
)
from rollflow.policies.methods.dqn import dqn_loss
from rollflow.policies.methods.sac import sac_loss
from rollflow.policies.off_policy import discounts, weighted_mean
from rollflow.rllib.configs import defaults
from rollflow.rllib.configs.translation import NETWORK, dense_layers
from rollflow.rllib.networks.catalog import ModelCatalog, models_of
from rollflow.rllib.networks.default import default_network, layer_settings
from rollflow.rllib.policies.gradient import GradientPolicy
from rollflow.rllib.policies.losses import with_statistics
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor


class _SoftQ(Exploration):
    """Draws actions by the softmax of Q over a temperature."""

    def choose(self, obs: Nest, outputs: Any, rng: Any) -> tuple[Nest, dict[str, Any]]:
        policy = self.policy
        q = policy.atoms.q_values(outputs) if policy.atoms else outputs
        scores = q / policy.config["exploration_config"].get("temperature", 1.0)
        chosen = (scores if rng is None else scores + ops.gumbel_like(scores, rng)).argmax(1)
        return chosen + int(policy.action_space.start), {}


class DQN(GradientPolicy, policies.DQNPolicy):
    """Q-learning with `hiddens` before the heads."""

    rllib_defaults = defaults.DQN
    explorations = "EpsilonGreedy", "PerWorkerEpsilonGreedy", "SoftQ", "StochasticSampling"
    loss = with_statistics(dqn_loss)

    def _make_network(self, critic: bool = True) -> Network:
        theirs = self.config[NETWORK] | {"vf_share_layers": True}
        layouts = self.observation_layout, self.action_layout
        heads = self._has_a_value(), self.config["hiddens"]
        return default_network(self.config["model"], theirs, *layouts, self.num_outputs, *heads)

    def _users_model(self) -> Any:
        config, settings = self.config, self.model_config()
        models, size = models_of(config["framework"]), self._choices()
        if config["hiddens"]:
            settings["no_final_linear"], size = True, [256, *settings["fcnet_hiddens"]][-1]
        heads = {
            "q_hiddens": config["hiddens"],
            "dueling": self._has_a_value(),
            "q_outputs": self.num_outputs,
        }
        given = self.observation_space, self.action_space, size, settings, config["framework"]
        model = ModelCatalog.get_model_v2(*given, "q_func", models.QModel, **heads)
        return models.QOutputs(model, self.num_outputs)

    @property
    def epsilon(self) -> float:
        """The current probability of a random action. As in RLlib, noisy layers leave it on."""
        config, rule = self.config, self.config["exploration_config"]
        if config["per_worker_exploration"] and config.get("worker_index"):
            return 0.4 ** (1 + 7 * (config["worker_index"] - 1) / max(config["num_workers"] - 1, 1))
        rule = defaults.DQN["exploration_config"] | rule
        first = rule.get("warmup_timesteps", 0)
        steps, rates = (
            [first, first + rule["epsilon_timesteps"]],
            [rule["initial_epsilon"], rule["final_epsilon"]],
        )
        return float(np.interp(self.global_timestep, steps, rates))

    def make_exploration(self) -> Any:
        if "Epsilon" in self.config["exploration_config"]["type"]:
            rule: EpsilonGreedy = policies.DQNPolicy.make_exploration(self)
            return rule
        return _SoftQ(self)


class SimpleQ(DQN):
    """Q-learning with none of DQN's extensions."""

    rllib_defaults = defaults.SIMPLE_Q


def _squashed(x: Tensor, epsilon: float) -> Tensor:
    """The value rescaling of Pohlen et al. 2018."""
    return ops.where(x < 0, -1.0, 1.0) * (ops.sqrt(ops.abs(x) + 1) - 1) + epsilon * x


def _stretched(x: Tensor, epsilon: float) -> Tensor:
    """The inverse of `_squashed`, in a form that keeps its digits in single precision."""
    shifted = ops.abs(x) + 1 + epsilon
    root = 2 * shifted / (1 + ops.sqrt(1 + 4 * epsilon * shifted))
    return ops.where(x < 0, -1.0, 1.0) * (root**2 - 1)


def _r2d2_loss(policy: Any, model: Any, dist_class: Any, batch: Any) -> LossAndStatistics:
    config, epsilon = policy.config, policy.config["h_function_epsilon"]
    if not config["use_h_function"] or policy.atoms:
        return dqn_loss(policy, model, dist_class, batch)
    own, targets = policy.drawn_weights()
    next_q = policy.q_of(*policy.next_outputs(model, batch, targets))
    best = ops.argmax(policy.next_outputs(model, batch, own)[0] if config["double_q"] else next_q)
    following = discounts(batch, config["gamma"]) * _stretched(ops.pick(next_q, best), epsilon)
    taken = ops.pick(policy.q_of(*policy.outputs(model, batch, own)), policy.action_indices(batch))
    errors = taken - ops.stop_gradient(_squashed(batch[SampleBatch.REWARDS] + following, epsilon))
    statistics = dict.fromkeys(("mean_q", "min_q", "max_q"), taken) | {TD_ERROR: errors}
    return weighted_mean(batch, huber(errors)), statistics


class R2D2(DQN):
    """DQN with a memory, and rescaled values."""

    rllib_defaults = defaults.R2D2
    loss = with_statistics(_r2d2_loss)

    def load_batch_into_buffer(self, batch: Any, buffer_index: int = 0) -> int:
        if self.config["zero_init_states"] and SampleBatch.STATE_IN in batch:
            batch = batch.copy(shallow=True)
            states = (s and map_leaves(np.zeros_like, s) for s in batch[SampleBatch.STATE_IN])
            batch[SampleBatch.STATE_IN] = np.fromiter(states, object)
        return super().load_batch_into_buffer(batch, buffer_index)


class _WithCritics(GradientPolicy):
    def _critics_settings(self) -> Config:
        return self.config["Q_model"]

    @contextlib.contextmanager
    def _with_the_critics_layers(self) -> Iterator[None]:
        ours, theirs = self.config["model"], merged(self.config[NETWORK], self._critics_settings())
        settings, is_padded = layer_settings(ours, theirs, self.observation_layout)
        # A critic's convolutions have no padding, so they keep our own sizes.
        filters = (ours if is_padded else settings)["conv_filters"]
        self.config["model"] = {**settings, "conv_filters": filters}
        try:
            yield
        finally:
            self.config["model"] = ours

    def add_parts(self, rng: np.random.Generator) -> None:
        with self._with_the_critics_layers():
            super().add_parts(rng)


class DDPG(_WithCritics, TD3Policy):
    """DDPG's and TD3's policy, with a weight penalty, and noise that fades."""

    rllib_defaults = defaults.DDPG
    explorations = "OrnsteinUhlenbeckNoise", "GaussianNoise"

    def _critics_settings(self) -> Config:
        return dense_layers(self.config["critic_hiddens"], self.config["critic_hidden_activation"])

    def make_exploration(self) -> Exploration:
        rule = (
            defaults.DDPG["exploration_config"]
            | {"stddev": 0.1}
            | self.config["exploration_config"]
        )
        steps = [rule["random_timesteps"], rule["random_timesteps"] + rule["scale_timesteps"]]
        scale = float(
            np.interp(self.global_timestep, steps, [rule["initial_scale"], rule["final_scale"]])
        )
        if rule["type"] == "GaussianNoise":
            noise = GaussianNoise(self, scale * rule["stddev"])
        else:  # RLlib's is a share of the actions' whole range, and ours of half.
            stddev = 2 * scale * rule["ou_base_scale"] * rule["ou_sigma"]
            noise = OrnsteinUhlenbeckNoise(self, stddev, rule["ou_theta"])
        return RandomWarmUp(self, rule["random_timesteps"], noise)

    def _penalty(self, prefix: str) -> Any:
        weights = (w for n, w in self.tensors().items() if n.startswith(prefix) and "bias" not in n)
        each = (ops.sum_last(ops.reshape(weight * weight, (-1,))) for weight in weights)
        return self.config["l2_reg"] * sum(each) / 2 if self.config["l2_reg"] else 0.0

    def error_loss(self, errors: Tensor) -> Tensor:
        limit = self.config["huber_threshold"]
        return limit**2 * huber(errors / limit) if self.config["use_huber"] else errors**2 / 2

    @pure
    def critic_loss(self, model: Any, dist_class: Any, batch: Any) -> Any:
        loss, statistics = super().critic_loss(model, dist_class, batch)
        return loss + self._penalty("critics."), statistics

    @pure
    def actor_loss(self, model: Any, dist_class: Any, batch: Any) -> Any:
        return super().actor_loss(model, dist_class, batch) + self._penalty(("policy.", "shared."))  # type: ignore[arg-type]


class SAC(_WithCritics, policies.SACPolicy):
    """Soft actor-critic."""

    rllib_defaults = defaults.SAC
    rescales_actions = False
    loss = with_statistics(sac_loss)


class CQL(_WithCritics, policies.CQLPolicy):
    """Conservative Q-learning."""

    rllib_defaults = defaults.CQL
    rescales_actions = False
    loss = with_statistics(policies.CQLPolicy.loss)


class MARWIL(GradientPolicy, policies.MARWILPolicy):
    """Cloning that is weighted by advantages."""

    rllib_defaults = defaults.MARWIL
    loss = with_statistics(policies.MARWILPolicy.loss)
