"""Soft actor-critic with twin critics and a tuned temperature (Haarnoja et al. 2018)."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rollflow.batches import SampleBatch
from rollflow.core.arrays import like
from rollflow.core.errors import ConfigError
from rollflow.core.nests import Nest
from rollflow.core.settings import Auto, NonNegative, Number, Positive, Section
from rollflow.distributions.continuous import SquashedGaussian
from rollflow.learning.hyper import pure
from rollflow.learning.statistics import TD_ERROR, LossAndStatistics
from rollflow.learning.weight_groups import WeightGroup
from rollflow.models.layers import SideNetwork, Weights
from rollflow.models.network import Network
from rollflow.policies.config import PolicyConfig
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

_LOG_ALPHA = "temperature.log_alpha"
_UNIT_ACTIONS = "unit_actions"


class SACPolicyConfig(Section):
    twin_q: bool = True
    """Two critics, of which the lower counts."""
    initial_alpha: Positive = 1.0
    """The first temperature, which weights the entropy."""
    target_entropy: Number | Auto = "auto"
    """What the temperature steers towards. `auto` is minus the number of action dimensions."""
    critic_lr: NonNegative | None = None
    """The critics' learning rate. Unset, it is `lr`."""
    alpha_lr: NonNegative | None = None
    """The temperature's. Unset, it is `lr`; 0 keeps the temperature fixed."""


@pure
def sac_loss(
    policy: Any, model: Any, dist_class: Any, batch: Mapping[str, Any]
) -> LossAndStatistics:
    """Returns the sum of the critic, actor and temperature losses, and statistics with `td_error`.

    Each of the three reaches only its own weights. `policy` must be a `SACPolicy`.
    """
    weights, obs, next_obs = policy.tensors(), batch[SampleBatch.OBS], batch[SampleBatch.NEXT_OBS]
    fixed = {name: ops.stop_gradient(weight) for name, weight in weights.items()}
    alpha = ops.exp(fixed[_LOG_ALPHA][0])

    next_inputs, _ = policy.backend.weights.run_with(model, {}, next_obs)
    next_actions, next_logp = SquashedGaussian(next_inputs).unit_sample_and_logp()
    next_q = policy.lowest_q(policy.target_tensors(), next_obs, next_actions)
    targets = bootstrapped(batch, policy.config["gamma"], next_q - alpha * next_logp)
    taken = [critic(weights, obs, batch[_UNIT_ACTIONS])[:, 0] for critic in policy.critics]
    critic_loss = weighted_mean(batch, sum(0.5 * (q - targets) ** 2 for q in taken))

    actions, logp = SquashedGaussian(model(batch)[0]).unit_sample_and_logp()
    actor_loss = ops.mean(alpha * logp - policy.lowest_q(fixed, obs, actions))
    entropy = -ops.mean(ops.stop_gradient(logp))
    alpha_loss = weights[_LOG_ALPHA][0] * (entropy - policy.target_entropy)
    return critic_loss + actor_loss + alpha_loss, {
        "critic_loss": critic_loss,
        "actor_loss": actor_loss,
        "alpha_loss": alpha_loss,
        "alpha": alpha,
        "entropy": entropy,
        **dict.fromkeys(("mean_q", "min_q", "max_q"), taken[0]),
        TD_ERROR: sum(ops.abs(q - targets) for q in taken) / len(taken),
    }


class SACPolicy(GradientPolicy):
    """Soft actor-critic. The model is the actor, and the critics are added to it."""

    config_sections = (PolicyConfig, OffPolicyConfig, SACPolicyConfig)
    hyper_keys = ("critic_lr", "alpha_lr")
    loss = sac_loss
    learns_from_replay = True
    target_tensors = target_tensors
    update_target = update_target
    compute_td_error = compute_td_error
    postprocess_fragment = add_priorities
    rescales_actions = False  # Its distribution spans the bounds already.

    @classmethod
    def get_default_config(cls) -> dict[str, Any]:
        model = {"fcnet_hiddens": [256, 256], "fcnet_activation": "relu", "vf_share_layers": False}
        return {"tau": 0.005, "grad_clip": None, "model": model}

    def _make_distribution(self) -> tuple[Callable[..., Any], int]:
        if not isinstance(space := self.action_space, spaces.Box):
            other = "DQN" if isinstance(space, spaces.Discrete) else "PPO"
            raise ConfigError(f"SAC needs a Box of actions, not {space}. Use {other} for those.")
        if not (space.is_bounded() and (space.low < space.high).all()):
            raise ConfigError(
                f"SAC squashes actions between their bounds, and {space} has no finite range. "
                "Give it one, or use PPO."
            )
        if self.config["model"]["custom_action_dist"] is not None:
            raise ConfigError(
                "SAC's Gaussian is squashed, so leave out 'model.custom_action_dist'."
            )
        if self.config["model"]["log_std_init"]:
            raise ConfigError("SAC's model computes its deviations, so 'log_std_init' has no use.")
        return functools.partial(SquashedGaussian, space=space), super()._make_distribution()[1]

    def _make_network(self, **options: Any) -> Network:
        return super()._make_network(critic=False, free_log_std=False)

    def add_parts(self, rng: np.random.Generator) -> None:
        config, size = self.config, self.num_outputs // 2
        wanted = config["target_entropy"]
        self.target_entropy = -size if wanted == "auto" else wanted
        self.critics = [
            SideNetwork(f"critics.{index}", self.observation_layout, 1, config["model"], size)
            for index in range(1 + config["twin_q"])
        ]
        weights = {n: w for critic in self.critics for n, w in critic.initial_weights(rng).items()}
        self.add_weights({**weights, _LOG_ALPHA: np.array([math.log(config["initial_alpha"])])})
        self._target_network = TargetNetwork(self.model_runner, weights)

    def weight_groups(self) -> Sequence[WeightGroup]:
        critic_lr, alpha_lr = (key if key in self.hyper else "lr" for key in SACPolicy.hyper_keys)
        return [
            WeightGroup("critic", ("critics.",), critic_lr, self.config["grad_clip"]),
            WeightGroup("alpha", (_LOG_ALPHA,), alpha_lr),
        ]

    def lowest_q(self, weights: Weights, obs: Nest, unit_actions: Tensor) -> Tensor:
        """Returns the lowest critic's value of actions in [-1, 1], by these weights."""
        each = (critic(weights, obs, unit_actions)[:, 0] for critic in self.critics)
        return functools.reduce(ops.minimum, each)

    def derived_columns(self, batch: SampleBatch) -> dict[str, np.ndarray]:
        space: Any = self.action_space
        low, high = (like(bound, batch[SampleBatch.ACTIONS]) for bound in (space.low, space.high))
        unit = 2 * (batch[SampleBatch.ACTIONS] - low) / (high - low) - 1
        return {_UNIT_ACTIONS: unit.reshape(batch.count, -1)}
