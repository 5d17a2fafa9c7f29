"""What actor-critic policies share: their settings, advantages and the critic's weights."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from pydantic import Field

from rollflow.batches import SampleBatch, compute_advantages
from rollflow.batches.returns import vtrace
from rollflow.core.arrays import is_tensor, like, namespace, to_numpy
from rollflow.core.errors import ConfigError
from rollflow.core.settings import Count, Fraction, NonNegative, Positive, Section, Size
from rollflow.learning.sequences import stacked_states
from rollflow.learning.weight_groups import WeightGroup


class ActorCriticConfig(Section):
    lambda_: Fraction = Field(0.95, alias="lambda")
    """GAE's trade between bias (0) and variance (1)."""
    vf_loss_coeff: NonNegative = 0.5
    """The weight of the value loss."""
    entropy_coeff: NonNegative = 0.0
    """The weight of the entropy bonus."""
    vf_lr: NonNegative | None = None
    """If set, the value's weights have an optimizer of their own with this rate, and are clipped to
    `grad_clip` apart from the policy's."""
    vf_weights: list[str] = Field(default_factory=lambda: ["value."])
    """With `vf_lr`: how the names of the value's weights begin."""
    critic_sees_state: bool = False
    """Gives the value function, and not the actor, the
    [`state()`](multi-agent.md#a-critic-that-sees-the-whole-state) of an environment with many
    agents."""


class VTraceConfig(Section):
    vtrace_clip_rho_threshold: Positive = 1.0
    """The largest importance weight of a row's own error in the value targets."""
    vtrace_clip_c_threshold: Positive = 1.0
    """The largest importance weight with which later errors are carried back."""


class EpochsConfig(Section):
    """The config keys of algorithms that run epochs of SGD on each batch."""

    num_sgd_iter: Size = 10
    """Epochs over each batch."""
    sgd_minibatch_size: Count = 256
    """Rows per gradient step. Unless it is set, at most `train_batch_size`."""


def values_after(
    policy: Any, batch: SampleBatch, values: np.ndarray, critic: Callable[..., Any] | None = None
) -> np.ndarray:
    """The value of each row's next observation: 0 if its episode terminated.

    `critic` takes the place of `policy.compute_values`.
    """
    if is_tensor(values) and SampleBatch.STATE_OUT not in batch:
        # For every row, since the host would have to wait to learn which are needed.
        xp, of_next = (
            namespace(values),
            (critic or policy.compute_values)(batch[SampleBatch.NEXT_OBS]),
        )
        next_values = xp.where(batch.segment_ends(), of_next, xp.roll(values, -1))
        return xp.where(batch[SampleBatch.TERMINATEDS], 0.0, next_values)
    ends = np.flatnonzero(to_numpy(batch.segment_ends()))
    next_values = namespace(values).roll(values, -1)
    next_values[like(ends, values)] = 0
    if len(cut_short := ends[~to_numpy(batch[SampleBatch.TERMINATEDS])[ends]]):
        given = [batch.next_obs_at(cut_short)]
        if SampleBatch.STATE_OUT in batch:
            if any(state is None for state in batch[SampleBatch.STATE_OUT][cut_short]):
                raise ValueError(
                    "This batch has been cut within an episode, where no state is stored to "
                    "bootstrap from. With a memory, compute returns on whole fragments."
                )
            given.append(stacked_states(batch[SampleBatch.STATE_OUT][cut_short]))
        next_values[like(cut_short, values)] = (critic or policy.compute_values)(*given)
    return next_values


def add_advantages(
    policy: Any, batch: SampleBatch, other_agent_batches: Any = None, episode: Any = None
) -> SampleBatch:
    """Adds `advantages`, `value_targets` and `next_vf_preds` to a batch by GAE, and returns it.

    It reads `gamma` and `lambda` from the policy's config, and can be a `postprocess_fn`.
    """
    if SampleBatch.VF_PREDS not in batch:
        raise ConfigError("Advantages need 'vf_preds', so the model needs a value_function().")
    batch[SampleBatch.NEXT_VF_PREDS] = values_after(policy, batch, batch[SampleBatch.VF_PREDS])
    batch[SampleBatch.ADVANTAGES], batch[SampleBatch.VALUE_TARGETS] = compute_advantages(
        batch, policy.config["gamma"], policy.config.get("lambda", 1.0)
    )
    return batch


# So that a policy which has it as `postprocess_fn` is spared splitting each fragment up.
add_advantages.works_on_fragments = True  # type: ignore[attr-defined]


def value_weight_groups(policy: Any) -> Sequence[WeightGroup]:
    """With `vf_lr`, returns the critic's weights as a group of their own."""
    if "vf_lr" not in policy.hyper:
        if policy.config.get("vf_lr") is not None:
            raise ConfigError(f"{type(policy).__name__} lacks 'vf_lr' among its hyper_keys.")
        if policy.config.get("vf_weights", ["value."]) != ["value."]:
            raise ConfigError("'vf_weights' has no use without 'vf_lr'.")
        return []
    if all(n.startswith(tuple(policy.config["vf_weights"])) for n in policy.get_weights()):
        raise ConfigError("'vf_weights' names every weight, which leaves none for the policy.")
    if policy.model_runner.is_default and policy.config["model"]["vf_share_layers"]:
        raise ConfigError(
            "With 'vf_lr', policy and value must have no weights in common. "
            "Set 'model.vf_share_layers' to false."
        )
    return [
        WeightGroup("vf", tuple(policy.config["vf_weights"]), "vf_lr", policy.config["grad_clip"])
    ]


def vtrace_targets(
    policy: Any, batch: SampleBatch, dist_inputs: np.ndarray, values: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns V-trace's value targets, unweighted advantages and log importance ratios.

    They have no gradient. Computing them before the update leaves a loss that is a mean over rows,
    which can be shuffled and shared among towers.
    """
    config = policy.config
    logp = policy.logp_of(dist_inputs, batch[SampleBatch.ACTIONS])
    log_ratios = logp - batch[SampleBatch.ACTION_LOGP]
    targets, advantages = vtrace(
        batch[SampleBatch.REWARDS],
        values,
        values_after(policy, batch, values),
        batch[SampleBatch.TERMINATEDS],
        batch.segment_ends(),
        log_ratios,
        config["gamma"],
        config["lambda"],
        config["vtrace_clip_rho_threshold"],
        config["vtrace_clip_c_threshold"],
    )
    return targets, advantages, log_ratios
