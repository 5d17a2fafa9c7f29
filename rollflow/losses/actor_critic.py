"""The actor-critic losses, each written once for every backend."""

from collections.abc import Callable, Mapping
from typing import Any

from rollflow.batches import SampleBatch
from rollflow.batches.columns import check_one_per_row
from rollflow.distributions.base import Distribution
from rollflow.learning.hyper import pure
from rollflow.learning.statistics import LossAndStatistics
from rollflow.losses.values import clipped_squared_error, explained_variance, squared_error
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor


def clipped_surrogate(ratios: Tensor, advantages: Tensor, clip: Tensor) -> Tensor:
    """PPO's policy loss per row (Schulman et al. 2017)."""
    check_one_per_row(ratios=ratios, advantages=advantages)
    return -ops.minimum(ratios * advantages, ops.clip(ratios, 1 - clip, 1 + clip) * advantages)


@pure
def ppo_loss(
    policy: Any, model: Any, dist_class: Callable[..., Distribution], batch: Mapping[str, Any]
) -> LossAndStatistics:
    """Returns PPO's clipped surrogate with its value, entropy and KL terms, and statistics.

    It takes what every loss takes. The coefficients come from `policy.hyper`, and the batch needs
    `advantages`, `value_targets` and the columns that sampling adds.
    """
    distribution = dist_class(model(batch)[0], model)
    old = dist_class(batch[SampleBatch.ACTION_DIST_INPUTS], model)
    return ppo_terms(policy.hyper, distribution, old, model.value_function(), batch)


def probability_ratios(distribution: Distribution, batch: Mapping[str, Any]) -> Tensor:
    """Each action's probability now, over its probability when it was sampled."""
    return ops.exp(distribution.logp(batch[SampleBatch.ACTIONS]) - batch[SampleBatch.ACTION_LOGP])


def ppo_terms(
    hyper: Mapping[str, Tensor],
    distribution: Distribution,
    old: Distribution,
    values: Tensor,
    batch: Mapping[str, Any],
) -> LossAndStatistics:
    """PPO's loss for any actor and critic. `batch` is read for the columns that it names."""
    ratios, targets = probability_ratios(distribution, batch), batch[SampleBatch.VALUE_TARGETS]
    surrogate = clipped_surrogate(ratios, batch[SampleBatch.ADVANTAGES], hyper["clip_param"])
    if "vf_clip_param" in hyper:
        old_values = batch[SampleBatch.VF_PREDS]
        errors = clipped_squared_error(values, old_values, targets, hyper["vf_clip_param"])
    else:
        errors = squared_error(values, targets)
    kl = ops.mean(old.kl(distribution))
    loss, statistics = _actor_critic(hyper, surrogate, errors, distribution, values, targets)
    clipped = ops.to_float(ops.abs(ratios - 1) > hyper["clip_param"])
    statistics |= {"kl": kl, "clip_fraction": ops.mean(clipped)}
    return loss + hyper["kl_coeff"] * kl, statistics


@pure
def a2c_loss(
    policy: Any, model: Any, dist_class: Callable[..., Distribution], batch: Mapping[str, Any]
) -> LossAndStatistics:
    """Returns the policy-gradient loss with its value and entropy terms, and statistics.

    It follows Mnih et al. 2016. The coefficients come from `policy.hyper`, and the batch needs
    `advantages` and `value_targets`.
    """
    distribution = dist_class(model(batch)[0], model)
    logp, advantages = distribution.logp(batch[SampleBatch.ACTIONS]), batch[SampleBatch.ADVANTAGES]
    check_one_per_row(logp=logp, advantages=advantages)
    values, targets = model.value_function(), batch[SampleBatch.VALUE_TARGETS]
    errors = 0.5 * squared_error(values, targets)
    return _actor_critic(policy.hyper, -logp * advantages, errors, distribution, values, targets)


def _actor_critic(
    hyper: Mapping[str, Tensor],
    policy_losses: Tensor,
    value_losses: Tensor,
    distribution: Distribution,
    values: Tensor,
    targets: Tensor,
) -> LossAndStatistics:
    policy_loss, vf_loss = ops.mean(policy_losses), ops.mean(value_losses)
    entropy = ops.mean(entropies := distribution.entropy())
    loss = policy_loss + hyper["vf_loss_coeff"] * vf_loss - hyper["entropy_coeff"] * entropy
    return loss, {
        "policy_loss": policy_loss,
        "vf_loss": vf_loss,
        "entropy": entropy,
        "perplexity": ops.mean(ops.exp(entropies)),
        "vf_explained_var": explained_variance(values, targets),
    }
