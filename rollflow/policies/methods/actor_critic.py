"""The policies of A2C and PPO."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
from gymnasium import Space
from pydantic import Field

from rollflow.batches import SampleBatch, compute_advantages
from rollflow.core.errors import ConfigError
from rollflow.core.settings import (
    Config,
    Count,
    Fraction,
    NonNegative,
    Positive,
    Section,
    Sections,
    Size,
)
from rollflow.learning.sequences import stacked_states
from rollflow.learning.weight_groups import WeightGroup
from rollflow.losses.actor_critic import a2c_loss, ppo_loss
from rollflow.policies.config import PolicyConfig
from rollflow.policies.gradient_policy import GradientPolicy

_SMALLEST_KL_COEFF = 1e-6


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


class PPOPolicyConfig(Section):
    clip_param: Positive = 0.2
    """How far a probability ratio may move from 1 and still gain."""
    vf_clip_param: Positive | None = None
    """How far a value may move from its sampled one and still gain, in units of return."""
    kl_coeff: NonNegative = 0.0
    """The first weight of the adaptive KL penalty. 0 turns it off."""
    kl_target: Positive = 0.01
    """The KL per batch that the penalty steers towards."""


class EpochsConfig(Section):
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
    ends = np.flatnonzero(batch.segment_ends())
    next_values = np.roll(values, -1)
    next_values[ends] = 0
    if len(cut_short := ends[~batch[SampleBatch.TERMINATEDS][ends]]):
        given = [batch.next_obs_at(cut_short)]
        if SampleBatch.STATE_OUT in batch:
            if any(state is None for state in batch[SampleBatch.STATE_OUT][cut_short]):
                raise ValueError(
                    "This batch has been cut within an episode, where no state is stored to "
                    "bootstrap from. With a memory, compute returns on whole fragments."
                )
            given.append(stacked_states(batch[SampleBatch.STATE_OUT][cut_short]))
        next_values[cut_short] = (critic or policy.compute_values)(*given)
    return next_values


def add_advantages(
    policy: Any, batch: SampleBatch, other_agent_batches: Any = None, episode: Any = None
) -> SampleBatch:
    """Adds `advantages`, `value_targets` and `next_vf_preds`, by GAE. A valid `postprocess_fn`."""
    if SampleBatch.VF_PREDS not in batch:
        raise ConfigError("Advantages need 'vf_preds', so the model needs a value_function().")
    batch[SampleBatch.NEXT_VF_PREDS] = values_after(policy, batch, batch[SampleBatch.VF_PREDS])
    batch[SampleBatch.ADVANTAGES], batch[SampleBatch.VALUE_TARGETS] = compute_advantages(
        batch, policy.config["gamma"], policy.config.get("lambda", 1.0)
    )
    return batch


# So that a policy which has it as `postprocess_fn` is spared splitting each fragment up.
add_advantages.works_on_fragments = True  # type: ignore[attr-defined]


class A2CPolicy(GradientPolicy):
    config_sections: ClassVar[Sections] = (PolicyConfig, ActorCriticConfig)
    hyper_keys: tuple[str, ...] = ("vf_loss_coeff", "entropy_coeff", "vf_lr")
    loss = a2c_loss

    def __init__(
        self, observation_space: Space, action_space: Space, config: Config | None = None
    ) -> None:
        super().__init__(observation_space, action_space, config)
        if not hasattr(self.model, "value_function"):
            raise ConfigError(
                f"{type(self).__name__} has a critic, so {type(self.model).__name__} needs a "
                "value_function() method."
            )

    def weight_groups(self) -> Sequence[WeightGroup]:
        if "vf_lr" not in self.hyper:
            if self.config.get("vf_lr") is not None:
                raise ConfigError(f"{type(self).__name__} lacks 'vf_lr' among its hyper_keys.")
            if self.config.get("vf_weights", ["value."]) != ["value."]:
                raise ConfigError("'vf_weights' has no use without 'vf_lr'.")
            return []
        if all(n.startswith(tuple(self.config["vf_weights"])) for n in self.get_weights()):
            raise ConfigError("'vf_weights' names every weight, which leaves none for the policy.")
        if (
            type(self.model) is self.backend.DefaultModel
            and self.config["model"]["vf_share_layers"]
        ):
            raise ConfigError(
                "With 'vf_lr', policy and value must have no weights in common. "
                "Set 'model.vf_share_layers' to false."
            )
        return [
            WeightGroup("vf", tuple(self.config["vf_weights"]), "vf_lr", self.config["grad_clip"])
        ]

    def postprocess_fragment(self, batch: SampleBatch) -> SampleBatch:
        return add_advantages(self, batch)


class PPOPolicy(A2CPolicy):
    config_sections = (*A2CPolicy.config_sections, PPOPolicyConfig, EpochsConfig)
    hyper_keys = (*A2CPolicy.hyper_keys, "clip_param", "vf_clip_param", "kl_coeff")
    loss = ppo_loss

    def update_kl(self, sampled_kl: float) -> float:
        """Raises the KL penalty if the last update went too far, and lowers it if it was timid."""
        target = self.config["kl_target"]
        factor = 1.5 if sampled_kl > 2 * target else 0.5 if sampled_kl < target / 2 else 1.0
        if (coefficient := self.hyper.value("kl_coeff")) and not self.config["kl_coeff_schedule"]:
            # The floor keeps a long quiet spell from halving it beyond recovery.
            self.hyper["kl_coeff"] = max(factor * coefficient, _SMALLEST_KL_COEFF)
        return self.hyper.value("kl_coeff")
