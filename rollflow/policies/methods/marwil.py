"""Behaviour cloning, and MARWIL (Wang et al. 2018), which clones the better actions more."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from rollflow.batches import SampleBatch
from rollflow.core.settings import Fraction, NonNegative, Positive, Section, Sections
from rollflow.learning.hyper import pure
from rollflow.learning.statistics import LEARNER_STATS_KEY, LossAndStatistics
from rollflow.losses.values import explained_variance
from rollflow.policies.actor_critic import add_advantages
from rollflow.policies.config import PolicyConfig
from rollflow.policies.off_policy import ReplayPolicy
from rollflow.tensors import ops

_MEAN_SQUARE = "mean_squared_advantage"


class BCPolicy(ReplayPolicy):
    """Behaviour cloning: it makes the logged actions likely."""

    config_sections: ClassVar[Sections] = (PolicyConfig,)
    default_config: ClassVar[dict[str, Any]] = {"grad_clip": None}
    has_value_head = False

    @pure
    def loss(self, model: Any, dist_class: Any, batch: Mapping[str, Any]) -> Any:
        return -ops.mean(dist_class(model(batch)[0], model).logp(batch[SampleBatch.ACTIONS]))


class MARWILPolicyConfig(Section):
    beta: NonNegative = 1.0
    """How strongly an action's advantage weights it. With 0, all are cloned alike."""
    vf_coeff: NonNegative = 1.0
    """The weight of the value loss."""
    max_weight: Positive = 20.0
    """The most that one action may weigh."""
    moving_average_sqd_adv_norm_start: Positive = 100.0
    """The first mean square that advantages are divided by the root of."""
    moving_average_sqd_adv_norm_update_rate: Fraction = 0.01
    """The share of the way that it moves to each batch's."""


class MARWILPolicy(ReplayPolicy):
    """Clones each logged action in proportion to the exponential of its advantage."""

    config_sections: ClassVar[Sections] = (PolicyConfig, MARWILPolicyConfig)
    default_config: ClassVar[dict[str, Any]] = {"grad_clip": None}
    needs_critic = True

    def add_parts(self, rng: np.random.Generator) -> None:
        self.hyper[_MEAN_SQUARE] = self.config["moving_average_sqd_adv_norm_start"]

    def postprocess_fragment(self, batch: SampleBatch) -> SampleBatch:
        """Adds each row's discounted return as `value_targets`."""
        return add_advantages(self, batch)

    @pure
    def loss(self, model: Any, dist_class: Any, batch: Mapping[str, Any]) -> LossAndStatistics:
        config, returns = self.config, batch[SampleBatch.VALUE_TARGETS]
        logp = dist_class(model(batch)[0], model).logp(batch[SampleBatch.ACTIONS])
        advantages = returns - (values := model.value_function())
        scaled = config["beta"] * advantages / (ops.sqrt(self.hyper[_MEAN_SQUARE]) + 1e-8)
        weights = ops.exp(ops.minimum(ops.stop_gradient(scaled), math.log(config["max_weight"])))
        policy_loss, vf_loss = -ops.mean(weights * logp), 0.5 * ops.mean(advantages**2)
        return policy_loss + config["vf_coeff"] * vf_loss, {
            "policy_loss": policy_loss,
            "vf_loss": vf_loss,
            "vf_explained_var": explained_variance(values, returns),
        }

    def _after_update(self, info: Mapping[str, Any], updates: int) -> None:
        rate = self.config["moving_average_sqd_adv_norm_update_rate"]
        if (vf_loss := info[LEARNER_STATS_KEY].get("vf_loss")) is not None:
            now, share = self.hyper.value(_MEAN_SQUARE), 1 - (1 - rate) ** updates
            self.hyper[_MEAN_SQUARE] = now + share * (2 * vf_loss - now)
