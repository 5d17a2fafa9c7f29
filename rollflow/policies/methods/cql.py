"""Conservative Q-learning (Kumar et al. 2020): actions outside the data are valued low."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollflow.batches import SampleBatch
from rollflow.core.settings import CountOrZero, NonNegative, Number, Positive, Section, SmallCount
from rollflow.distributions.continuous import SquashedGaussian
from rollflow.learning.hyper import pure
from rollflow.learning.statistics import LossAndStatistics
from rollflow.learning.weight_groups import WeightGroup
from rollflow.policies.critics import QFunction
from rollflow.policies.methods.dqn import DQNPolicy, dqn_terms
from rollflow.policies.methods.sac import SACPolicy, actor_terms, critic_terms
from rollflow.policies.off_policy import bootstrapped
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor

_LOG_MULTIPLIER = "conservatism.log_multiplier"
_CLONING_LEFT = "cloning_updates_left"


class ConservatismConfig(Section):
    min_q_weight: NonNegative = 5.0
    """The weight of the penalty on actions that are valued above the logged one."""
    temperature: Positive = 1.0
    """The lower, the more that penalty falls on the highest of them."""


class CQLPolicyConfig(Section):
    num_actions: SmallCount = 10
    """That penalty's draws from each of three sources: uniform, and the actor at both states."""
    bc_iters: CountOrZero = 20_000
    """The first updates, in which the actor clones the data instead of following the critics."""
    lagrangian: bool = False
    """Learns a multiplier of the penalty, which holds it at `lagrangian_thresh`."""
    lagrangian_thresh: Number = 5.0
    """That target."""


def conservative_penalty(others: Tensor, logged: Tensor, config: Mapping[str, Any]) -> Tensor:
    """Returns the weighted mean of the soft maximum of `others`, [rows, n], less `logged`."""
    highest, temperature = ops.stop_gradient(ops.max_last(others)), config["temperature"]
    shares = ops.exp(ops.maximum(others - highest[:, None], -80 * temperature) / temperature)
    soft_maximum = highest + temperature * ops.log(ops.sum_last(shares))
    return config["min_q_weight"] * ops.mean(soft_maximum - logged)


class CQLPolicy(SACPolicy):
    """SAC for logged data, with a penalty on the critics and no entropy in their target."""

    config_sections = (*SACPolicy.config_sections, ConservatismConfig, CQLPolicyConfig)

    def add_parts(self, rng: np.random.Generator) -> None:
        super().add_parts(rng)
        self.hyper[_CLONING_LEFT] = self.config["bc_iters"]
        if self.config["lagrangian"]:
            self.add_weights({_LOG_MULTIPLIER: np.zeros(1)})

    def weight_groups(self) -> Sequence[WeightGroup]:
        critic, alpha = super().weight_groups()
        own = [WeightGroup("multiplier", (_LOG_MULTIPLIER,), critic.lr)]
        return [critic, alpha, *(own if self.config["lagrangian"] else [])]

    def _after_update(self, info: Mapping[str, Any], updates: int) -> None:
        self.hyper[_CLONING_LEFT] = max(self.hyper.value(_CLONING_LEFT) - updates, 0)

    @pure
    def loss(self, model: Any, dist_class: Any, batch: Mapping[str, Any]) -> LossAndStatistics:
        critics, next_inputs = self.critics, self.next_outputs(model, batch)[0]
        next_actions, _ = SquashedGaussian(next_inputs).unit_sample_and_logp()
        next_q = critics.after(self.target_tensors(), model, batch).lowest(next_actions)
        q = critics.at(self.tensors(), model, batch)
        taken = q.each(critics.unit_actions(batch))
        loss, statistics = critic_terms(
            batch, taken, bootstrapped(batch, self.config["gamma"], next_q)
        )

        inputs = self.outputs(model, batch)[0]
        others = self._values_of_other_actions(q, ops.stop_gradient(inputs), next_inputs)
        pairs = zip(others, taken, strict=True)
        penalty = sum(conservative_penalty(*pair, self.config) for pair in pairs) / len(taken)
        # SAC's critic loss is half the squared errors, so the penalties are halved too.
        loss += 0.5 * len(taken) * self._with_multiplier(penalty, statistics)

        following, alpha_loss, more = actor_terms(self, SquashedGaussian(inputs), q)
        logged_logp = dist_class(inputs, model).logp(batch[SampleBatch.ACTIONS])
        cloning = -more["alpha"] * more["entropy"] - ops.mean(logged_logp)
        actor_loss = ops.where(self.hyper[_CLONING_LEFT] > 0, cloning, following)
        statistics |= more | {"actor_loss": actor_loss, "conservative_penalty": penalty}
        return loss + actor_loss + alpha_loss, statistics

    def _values_of_other_actions(self, q: QFunction, *inputs: Tensor) -> list[Tensor]:
        """Each critic's Q of drawn actions, less their log density, as [rows, draws]."""
        count, rows = self.config["num_actions"], inputs[0].shape[0]
        drawn = SquashedGaussian(ops.concat([x for x in inputs for _ in range(count)], 0))
        actions, logp = drawn.unit_sample_and_logp()
        uniform = 2 * ops.to_float(ops.uniform_like(actions[: count * rows], None)) - 1
        of_uniform = 0 * logp[: count * rows] - actions.shape[1] * math.log(2)
        each = q.repeated(3 * count).each(ops.concat([actions, uniform], 0))
        weighted = (values - ops.concat([logp, of_uniform], 0) for values in each)
        return [ops.transpose(ops.reshape(values, (-1, rows)), (1, 0)) for values in weighted]

    def _with_multiplier(self, penalty: Tensor, statistics: dict[str, Any]) -> Tensor:
        """The critics descend it, and the multiplier ascends it."""
        if not self.config["lagrangian"]:
            return penalty
        multiplier = ops.exp(ops.minimum(self.tensors()[_LOG_MULTIPLIER][0], math.log(1e6)))
        statistics["multiplier"], excess = multiplier, penalty - self.config["lagrangian_thresh"]
        return ops.stop_gradient(multiplier) * excess - multiplier * ops.stop_gradient(excess)


class DiscreteCQLPolicy(DQNPolicy):
    """DQN for logged data, with a penalty on the soft maximum of Q over the legal actions."""

    config_sections = (*DQNPolicy.config_sections, ConservatismConfig)

    @pure
    def loss(self, model: Any, dist_class: Any, batch: Mapping[str, Any]) -> LossAndStatistics:
        loss, statistics, q = dqn_terms(self, model, batch)
        penalty = conservative_penalty(q, ops.pick(q, self.action_indices(batch)), self.config)
        return loss + penalty, statistics | {"conservative_penalty": penalty}
