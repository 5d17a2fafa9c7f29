"""Soft actor-critic with twin critics and a tuned temperature (Haarnoja et al. 2018)."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from rollflow.core.settings import Auto, NonNegative, Number, Positive, Section, Sections
from rollflow.distributions.continuous import SquashedGaussian
from rollflow.learning.hyper import pure
from rollflow.learning.statistics import TD_ERROR, LossAndStatistics
from rollflow.learning.weight_groups import WeightGroup
from rollflow.policies.critics import Critics, QFunction
from rollflow.policies.off_policy import ReplayPolicy, TargetNetwork, bootstrapped, weighted_mean
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor

LOG_ALPHA = "temperature.log_alpha"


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
    weights, critics = policy.tensors(), policy.critics
    alpha = ops.exp(ops.stop_gradient(weights[LOG_ALPHA][0]))

    following = SquashedGaussian(policy.next_outputs(model, batch)[0])
    next_actions, next_logp = following.unit_sample_and_logp()
    next_q = critics.after(policy.target_tensors(), model, batch).lowest(next_actions)
    targets = bootstrapped(batch, policy.config["gamma"], next_q - alpha * next_logp)
    q = critics.at(weights, model, batch)
    critic_loss, statistics = critic_terms(batch, q.each(critics.unit_actions(batch)), targets)

    distribution = SquashedGaussian(policy.outputs(model, batch)[0])
    actor_loss, alpha_loss, more = actor_terms(policy, distribution, q)
    return critic_loss + actor_loss + alpha_loss, statistics | more


def critic_terms(
    batch: Mapping[str, Any], taken: Sequence[Tensor], targets: Tensor
) -> LossAndStatistics:
    """Returns the sum of the critics' halved squared errors, and statistics with `td_error`."""
    loss = weighted_mean(batch, sum(0.5 * (q - targets) ** 2 for q in taken))
    return loss, {
        "critic_loss": loss,
        **dict.fromkeys(("mean_q", "min_q", "max_q"), taken[0]),
        TD_ERROR: sum(ops.abs(q - targets) for q in taken) / len(taken),
    }


def actor_terms(
    policy: Any, distribution: SquashedGaussian, q: QFunction
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Returns the actor's loss, the temperature's, and statistics."""
    log_alpha = policy.tensors()[LOG_ALPHA][0]
    alpha, (actions, logp) = (
        ops.exp(ops.stop_gradient(log_alpha)),
        distribution.unit_sample_and_logp(),
    )
    actor_loss = ops.mean(alpha * logp - q.fixed().lowest(actions))
    entropy = -ops.mean(logp)
    alpha_loss = log_alpha * (ops.stop_gradient(entropy) - policy.target_entropy)
    statistics = {"actor_loss": actor_loss, "alpha_loss": alpha_loss}
    return actor_loss, alpha_loss, statistics | {"alpha": alpha, "entropy": entropy}


class SACPolicy(ReplayPolicy):
    """Soft actor-critic. The model is the actor, and the critics are added to it."""

    config_sections: ClassVar[Sections] = (*ReplayPolicy.config_sections, SACPolicyConfig)
    hyper_keys: tuple[str, ...] = ("critic_lr", "alpha_lr")
    loss = sac_loss
    distribution = SquashedGaussian
    has_value_head = False
    rescales_actions = False  # Its distribution spans the bounds already.

    @classmethod
    def get_default_config(cls) -> dict[str, Any]:
        model = {"fcnet_hiddens": [256, 256], "fcnet_activation": "relu", "vf_share_layers": False}
        return {"tau": 0.005, "grad_clip": None, "model": model}

    def add_parts(self, rng: np.random.Generator) -> None:
        wanted = self.config["target_entropy"]
        self.target_entropy = -(self.num_outputs // 2) if wanted == "auto" else wanted
        self.critics = Critics(self, rng, 1 + self.config["twin_q"])
        self.add_weights({LOG_ALPHA: np.array([math.log(self.config["initial_alpha"])])})
        self.target_network = TargetNetwork(self, ["critics."])

    def weight_groups(self) -> Sequence[WeightGroup]:
        critic_lr, alpha_lr = (key if key in self.hyper else "lr" for key in SACPolicy.hyper_keys)
        return [
            WeightGroup("critic", ("critics.",), critic_lr, self.config["grad_clip"]),
            WeightGroup("alpha", (LOG_ALPHA,), alpha_lr),
        ]
