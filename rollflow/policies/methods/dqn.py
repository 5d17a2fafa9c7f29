"""DQN (Mnih et al. 2015): double (van Hasselt et al. 2016) and dueling (Wang et al. 2016)."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from rollflow.batches import SampleBatch
from rollflow.core.errors import ConfigError
from rollflow.core.locks import locked
from rollflow.core.nests import Nest
from rollflow.core.settings import CountOrZero, Fraction, Section, Sections
from rollflow.learning.hyper import pure
from rollflow.learning.statistics import TD_ERROR, LossAndStatistics
from rollflow.losses.values import huber
from rollflow.models import features
from rollflow.models.calls import run_once
from rollflow.models.network import Network
from rollflow.policies.config import PolicyConfig
from rollflow.policies.exploration import EpsilonGreedy
from rollflow.policies.gradient_policy import GradientPolicy
from rollflow.policies.off_policy import (
    OffPolicyConfig,
    TargetNetwork,
    add_priorities,
    bootstrapped,
    compute_td_error,
    target_tensors,
    update_target,
    weighted_mean,
)
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor


class DQNPolicyConfig(Section):
    double_q: bool = True
    """The online network picks the next action, and the target network values it."""
    dueling: bool = True
    """Q is the model's value plus its outputs, less their mean over the legal actions."""
    initial_epsilon: Fraction = 1.0
    """The share of actions that are drawn at random, at first."""
    final_epsilon: Fraction = 0.02
    """The same from `epsilon_timesteps` on."""
    epsilon_timesteps: CountOrZero = 10_000
    """The sampled steps over which it falls, in a straight line."""
    per_worker_exploration: bool = False
    """Each remote worker has a fixed rate of its own instead, from 0.4 down to 0.4⁸."""


def q_values(outputs: Tensor, values: Tensor | None, dueling: bool) -> Tensor:
    """Returns Q from a model's masked outputs and values. An illegal action stays very low."""
    if not dueling:
        return outputs
    legal = features.is_legal(outputs)
    choices = ops.maximum(ops.sum_last(ops.to_float(legal)), 1.0)
    mean = ops.sum_last(ops.where(legal, outputs, 0.0)) / choices
    return ops.where(legal, outputs + (values - mean)[:, None], outputs)


@pure
def dqn_loss(
    policy: Any, model: Any, dist_class: Any, batch: Mapping[str, Any]
) -> LossAndStatistics:
    """Returns the Huber loss of Q against its n-step target, and statistics with `td_error`.

    It takes what every loss takes, and `policy` must be a `DQNPolicy`.
    """
    config, next_obs = policy.config, batch[SampleBatch.NEXT_OBS]
    next_q = policy.target_q(next_obs)
    run_with = policy.backend.weights.run_with
    choosing = run_with(model, {}, next_obs)[0] if config["double_q"] else next_q
    next_values = ops.pick(next_q, ops.argmax(choosing))
    # An episode's last observation may allow no action.
    next_values = ops.where(features.is_legal(next_values), next_values, 0.0)
    q = q_values(*run_once(model, batch[SampleBatch.OBS]), config["dueling"])
    taken = ops.pick(q, policy.action_indices(batch))
    errors = taken - bootstrapped(batch, config["gamma"], next_values)
    statistics = {"mean_q": taken, "min_q": taken, "max_q": taken, "mean_td_error": errors}
    return weighted_mean(batch, huber(errors)), {**statistics, TD_ERROR: errors}


class DQNPolicy(GradientPolicy):
    """Learns Q from replay. It acts greedily, or with probability `epsilon` at random."""

    config_sections: ClassVar[Sections] = (PolicyConfig, OffPolicyConfig, DQNPolicyConfig)
    loss = dqn_loss
    learns_from_replay = True
    target_tensors = target_tensors
    update_target = update_target
    compute_td_error = compute_td_error
    postprocess_fragment = add_priorities

    @classmethod
    def get_default_config(cls) -> dict[str, Any]:
        return {"grad_clip": 10, "model": {"vf_share_layers": True, "fcnet_activation": "relu"}}

    def _make_distribution(self) -> tuple[Callable[..., Any], int]:
        if not isinstance(space := self.action_space, spaces.Discrete):
            other = "SAC" if isinstance(space, spaces.Box) else "PPO"
            raise ConfigError(
                f"{type(self).__name__} needs Discrete actions, not {space}. Use {other} for those."
            )
        if self.config["model"]["custom_action_dist"] is not None:
            raise ConfigError(f"{type(self).__name__} has no use for 'model.custom_action_dist'.")
        if self._overrides("extra_action_out"):
            raise ConfigError(
                f"{type(self).__name__} draws from no distribution, so extra_action_out would "
                "never run. Override compute_actions instead."
            )
        falling = {
            k: f.default for k, f in DQNPolicyConfig.fields_by_key().items() if "epsilon" in k
        }
        if self._has_rates_per_worker() and any(self.config[k] != falling[k] for k in falling):
            raise ConfigError(
                "With 'per_worker_exploration' each worker's rate is fixed. Set that to false, or "
                f"leave out {', '.join(map(repr, falling))}."
            )
        self._first_action = int(space.start)
        return super()._make_distribution()

    def _make_network(self, **options: Any) -> Network:
        return super()._make_network(critic=self.config["dueling"])

    def add_parts(self, rng: np.random.Generator) -> None:
        if self.config["dueling"] and not hasattr(self.model, "value_function"):
            raise ConfigError(
                f"A dueling network has a value, so {type(self.model).__name__} needs a "
                "value_function() method. Or set 'dueling' to false."
            )
        self._target_network = TargetNetwork(
            self.model_runner, self.backend.weights.shapes(self.model)
        )

    def action_indices(self, batch: Mapping[str, Any]) -> Tensor:
        """Returns the batch's actions, counted from 0."""
        return ops.to_int(batch[SampleBatch.ACTIONS]) - self._first_action

    def target_q(self, obs: Nest) -> Tensor:
        """Returns the target network's Q for normalised observations, inside a loss."""
        outputs = self.backend.weights.run_with(self.model, self.target_tensors(), obs)
        return q_values(outputs[0], outputs[1], self.config["dueling"])

    @locked
    def compute_q_values(self, obs: Nest) -> np.ndarray:
        """Returns Q with the shape [rows, actions], for raw observations."""
        outputs, values = self.model_runner.forward(obs)
        return q_values(outputs, values, self.config["dueling"])

    def _on_distributions(self, function: Callable[..., Tensor], *arrays: Nest) -> np.ndarray:
        raise ConfigError(
            f"{type(self).__name__} draws from no distribution, so it has no log-probabilities "
            "or KL. Use compute_q_values."
        )

    def compute_values(self, obs: Nest, state: Sequence[Any] | None = None) -> np.ndarray:
        """Returns the largest Q of each row."""
        return ops.max_last(self.compute_q_values(obs))

    def greedy_outputs(self, obs: Nest, inputs: Tensor, values: Any) -> dict[str, Nest]:
        q = q_values(inputs, values, self.config["dueling"])
        return {SampleBatch.ACTIONS: ops.argmax(inputs) + self._first_action, "q_values": q}

    def _has_rates_per_worker(self) -> bool:
        is_remote = self.config.get("num_workers") or self.config.get("worker_index")
        return bool(self.config["per_worker_exploration"] and is_remote)

    @property
    def epsilon(self) -> float:
        """The current probability of a random action."""
        config = self.config
        if config["per_worker_exploration"] and (index := config.get("worker_index")):
            return 0.4 ** (1 + 7 * (index - 1) / max(config.get("num_workers", 1) - 1, 1))
        steps = config["epsilon_timesteps"]
        done = min(self.global_timestep / steps, 1) if steps else 1
        return (1 - done) * config["initial_epsilon"] + done * config["final_epsilon"]

    def _current_hyper(self) -> dict[str, float]:
        rates = {} if self._has_rates_per_worker() else {"cur_epsilon": self.epsilon}
        return super()._current_hyper() | rates

    def _make_exploration(self, explore: bool) -> EpsilonGreedy:
        rng, is_masked = self.rng if explore else None, self.model_runner.is_masked
        return EpsilonGreedy(self.epsilon, rng, self.action_layout, self._first_action, is_masked)
