"""The policies of PG, A2C, PPO, IMPALA and APPO, with RLlib's losses."""

from typing import Any, ClassVar

import numpy as np

from rollflow import policies
from rollflow.batches import SampleBatch
from rollflow.batches.returns import vtrace
from rollflow.core.settings import Config
from rollflow.learning.statistics import LossAndStatistics
from rollflow.losses.actor_critic import clipped_surrogate, ppo_loss, probability_ratios
from rollflow.losses.values import explained_variance, squared_error
from rollflow.policies.actor_critic import values_after
from rollflow.rllib.configs import defaults
from rollflow.rllib.policies.gradient import GradientPolicy
from rollflow.rllib.policies.losses import with_statistics
from rollflow.rllib.sample_batch import compute_gae_for_sample_batch
from rollflow.tensors import ops

_COUNTED = "counts_in_the_loss"


class _WithAdvantages(GradientPolicy):
    def postprocess_fragment(self, batch: SampleBatch) -> SampleBatch:
        return compute_gae_for_sample_batch(self, batch)


def _pg_loss(policy: Any, model: Any, dist_class: Any, batch: Any) -> LossAndStatistics:
    logp = dist_class(model(batch)[0], model).logp(batch[SampleBatch.ACTIONS])
    loss = -ops.mean(logp * batch[SampleBatch.ADVANTAGES])
    return loss, {"policy_loss": loss}


class PG(_WithAdvantages):
    """The plain policy gradient, on discounted returns."""

    rllib_defaults: ClassVar[Config] = {**defaults.PG, "use_critic": False}
    has_value_head = False
    loss = with_statistics(_pg_loss)


def _summed_loss(policy: Any, model: Any, dist_class: Any, batch: Any) -> LossAndStatistics:
    """A2C's loss, added up over the rows and not averaged."""
    distribution, hyper = dist_class(model(batch)[0], model), policy.hyper
    counted = batch[_COUNTED] if _COUNTED in batch else 0 * batch[SampleBatch.REWARDS] + 1
    logp, targets = distribution.logp(batch[SampleBatch.ACTIONS]), batch[SampleBatch.VALUE_TARGETS]
    policy_loss = -ops.sum_last(counted * logp * batch[SampleBatch.ADVANTAGES])
    entropy = ops.sum_last(counted * distribution.entropy())
    statistics = {"policy_loss": policy_loss, "entropy": entropy / ops.sum_last(counted)}
    loss = policy_loss - hyper["entropy_coeff"] * entropy
    if policy.config.get("use_critic", True):
        values = model.value_function()
        vf_loss = 0.5 * ops.sum_last(counted * squared_error(values, targets))
        loss += hyper["vf_loss_coeff"] * vf_loss
        statistics |= {"vf_loss": vf_loss, "vf_explained_var": explained_variance(values, targets)}
    return loss, statistics


class A3C(_WithAdvantages, policies.A2CPolicy):
    """Advantage actor-critic."""

    rllib_defaults = defaults.A3C
    loss = with_statistics(_summed_loss)


def _ppo_loss(policy: Any, model: Any, dist_class: Any, batch: Any) -> LossAndStatistics:
    """PPO's loss, in which `vf_clip_param` caps the squared error."""
    distribution, hyper = dist_class(model(batch)[0], model), policy.hyper
    ratios, targets = probability_ratios(distribution, batch), batch[SampleBatch.VALUE_TARGETS]
    surrogate = clipped_surrogate(ratios, batch[SampleBatch.ADVANTAGES], hyper["clip_param"])
    statistics = {"policy_loss": ops.mean(surrogate), "entropy": ops.mean(distribution.entropy())}
    loss = statistics["policy_loss"] - hyper["entropy_coeff"] * statistics["entropy"]
    statistics["kl"] = 0 * loss
    if policy.config["kl_coeff"]:  # A user's distribution need not have a KL otherwise.
        old = dist_class(batch[SampleBatch.ACTION_DIST_INPUTS], model)
        statistics["kl"] = ops.mean(old.kl(distribution))
        loss += hyper["kl_coeff"] * statistics["kl"]
    if policy.config["use_critic"]:
        values = model.value_function()
        vf_loss = ops.mean(ops.minimum(squared_error(values, targets), hyper["vf_clip_param"]))
        loss += hyper["vf_loss_coeff"] * vf_loss
        statistics |= {"vf_loss": vf_loss, "vf_explained_var": explained_variance(values, targets)}
    return loss, statistics


class PPO(_WithAdvantages, policies.PPOPolicy):
    """Proximal policy optimization."""

    rllib_defaults = defaults.PPO
    loss = with_statistics(_ppo_loss)


class _VTrace(GradientPolicy):
    """Learns on V-trace's targets or, without `vtrace`, on GAE's."""

    def before_init(self) -> None:
        self.late_columns = (*type(self).late_columns, _COUNTED) if self.config["vtrace"] else ()

    def postprocess_fragment(self, batch: SampleBatch) -> SampleBatch:
        return batch if self.config["vtrace"] else compute_gae_for_sample_batch(self, batch)

    def _vtrace(self, batch: SampleBatch, inputs: Any, values: Any) -> tuple[dict[str, Any], Any]:
        """Returns the targets and unweighted advantages, and the log importance ratios."""
        config, ends, counted = self.config, batch.segment_ends(), np.ones(batch.count, np.float32)
        if config["vtrace_drop_last_ts"] and (length := config["rollout_fragment_length"]) > 1:
            counted[length - 1 :: length] = 0
            ends = ends | np.roll(counted == 0, -1)
        log_ratios = (
            self.logp_of(inputs, batch[SampleBatch.ACTIONS]) - batch[SampleBatch.ACTION_LOGP]
        )
        steps = batch[SampleBatch.REWARDS], values, values_after(self, batch, values)
        limits = config["gamma"], 1.0, config["vtrace_clip_rho_threshold"]
        found = vtrace(*steps, batch[SampleBatch.TERMINATEDS], ends, log_ratios, *limits)
        names = SampleBatch.VALUE_TARGETS, SampleBatch.ADVANTAGES, _COUNTED
        return dict(zip(names, (*found, counted), strict=True)), log_ratios

    def compute_late_columns(
        self, batch: SampleBatch, dist_inputs: Any, values: Any
    ) -> dict[str, Any]:
        columns, log_ratios = self._vtrace(batch, dist_inputs, values)
        limit = np.log(self.config["vtrace_clip_pg_rho_threshold"])
        weights = np.exp(np.minimum(log_ratios, limit))
        if isinstance(self, APPO):  # Its surrogate multiplies by the ratio itself.
            weights = columns[_COUNTED] / columns[_COUNTED].mean()
        return columns | {SampleBatch.ADVANTAGES: weights * columns[SampleBatch.ADVANTAGES]}


class VTrace(_VTrace, policies.IMPALAPolicy):
    """IMPALA's policy."""

    rllib_defaults = defaults.IMPALA
    loss = with_statistics(_summed_loss)


def _appo_loss(policy: Any, model: Any, dist_class: Any, batch: Any) -> LossAndStatistics:
    loss, statistics = ppo_loss(policy, model, dist_class, batch)
    # RLlib halves the squared error.
    share = 0.5 if policy.config["use_critic"] else 1.0
    return loss - share * policy.hyper["vf_loss_coeff"] * statistics["vf_loss"], statistics


class APPO(_VTrace, policies.APPOPolicy):
    """Asynchronous PPO."""

    rllib_defaults = defaults.APPO
    loss = with_statistics(_appo_loss)
