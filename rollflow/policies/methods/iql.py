"""Implicit Q-learning (Kostrikov et al. 2021), which never values an action outside the data."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from rollflow.batches import SampleBatch
from rollflow.core.errors import ConfigError
from rollflow.core.settings import NonNegative, Positive, Section
from rollflow.learning.hyper import pure
from rollflow.learning.objectives import Objective
from rollflow.learning.statistics import TD_ERROR, LossAndStatistics
from rollflow.models.layers import SideNetwork
from rollflow.policies.critics import Critics
from rollflow.policies.methods.sac import SACPolicy
from rollflow.policies.off_policy import ReplayPolicy, TargetNetwork, bootstrapped, weighted_mean
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor


class IQLPolicyConfig(Section):
    expectile: Annotated[Positive, Field(lt=1)] = 0.7
    """V is this expectile of the logged actions' Q. 0.5 is their mean, and near 1 their maximum."""
    beta: NonNegative = 3.0
    """The actor clones an action in proportion to exp(`beta` times its advantage)."""
    max_weight: Positive = 100.0
    """The most that one action may weigh."""
    critic_lr: NonNegative | None = None
    """The learning rate of Q and V. Unset, it is `lr`."""


class IQLPolicy(ReplayPolicy):
    """An actor, two critics and a value, as the objectives `value`, `actor` and `critic`."""

    config_sections = (*ReplayPolicy.config_sections, IQLPolicyConfig)
    default_config: ClassVar[dict[str, Any]] = SACPolicy.get_default_config() | {"lr": 3e-4}
    hyper_keys = ("critic_lr",)
    has_value_head = False

    def add_parts(self, rng: np.random.Generator) -> None:
        if self.model_runner.recurrence:
            raise ConfigError("IQL's value has no memory, so its model cannot have one. Use CQL.")
        self.critics = Critics(self, rng)
        self.value = SideNetwork("state_value", self.observation_layout, 1, self.config["model"])
        self.add_weights(self.value.initial_weights(rng))
        self.target_network = TargetNetwork(self, ["critics."])

    def objectives(self) -> list[Objective]:
        return [
            Objective("value", self.value_loss, ["state_value."], "critic_lr"),
            Objective("actor", self.actor_loss),
            Objective("critic", self.critic_loss, ["critics."], "critic_lr"),
        ]

    def _advantages(self, model: Any, batch: Mapping[str, Any]) -> Tensor:
        q = self.critics.at(self.target_tensors(), model, batch)
        values = self.value(self.tensors(), batch[SampleBatch.OBS])[:, 0]
        return q.lowest(self.critics.unit_actions(batch)) - values

    @pure
    def value_loss(self, model: Any, dist_class: Any, batch: Mapping[str, Any]) -> Tensor:
        """The expectile regression of V on the logged actions' Q."""
        advantages = self._advantages(model, batch)
        weights = ops.abs(self.config["expectile"] - ops.to_float(advantages < 0))
        return weighted_mean(batch, weights * advantages**2)

    @pure
    def actor_loss(self, model: Any, dist_class: Any, batch: Mapping[str, Any]) -> Any:
        """The cloning of the logged actions, weighted by their advantages."""
        scaled = self.config["beta"] * ops.stop_gradient(self._advantages(model, batch))
        weights = ops.exp(ops.minimum(scaled, math.log(self.config["max_weight"])))
        logp = dist_class(model(batch)[0], model).logp(batch[SampleBatch.ACTIONS])
        return -weighted_mean(batch, weights * logp), {"mean_weight": weights}

    @pure
    def critic_loss(
        self, model: Any, dist_class: Any, batch: Mapping[str, Any]
    ) -> LossAndStatistics:
        """The squared error of each critic from a target that bootstraps from V."""
        next_values = self.value(self.tensors(), batch[SampleBatch.NEXT_OBS])[:, 0]
        targets = bootstrapped(batch, self.config["gamma"], next_values)
        each = self.critics.at(self.tensors(), model, batch).each(self.critics.unit_actions(batch))
        loss = weighted_mean(batch, sum((q - targets) ** 2 for q in each))
        return loss, {"mean_q": each[0], TD_ERROR: each[0] - targets}
