"""Proximal policy optimization (Schulman et al. 2017)."""

from typing import ClassVar

from rollflow.batches.sample_batch import SampleBatch
from rollflow.core.settings import NonNegative, Positive, Section, Sections
from rollflow.losses.actor_critic import ppo_loss
from rollflow.policies.actor_critic import EpochsConfig, add_advantages, value_weight_groups
from rollflow.policies.gradient_policy import GradientPolicy
from rollflow.policies.methods.a2c import A2CPolicy

_SMALLEST_KL_COEFF = 1e-6


class PPOPolicyConfig(Section):
    clip_param: Positive = 0.2
    """How far a probability ratio may move from 1 and still gain."""
    vf_clip_param: Positive | None = None
    """How far a value may move from its sampled one and still gain, in units of return."""
    kl_coeff: NonNegative = 0.0
    """The first weight of the adaptive KL penalty. 0 turns it off."""
    kl_target: Positive = 0.01
    """The KL per batch that the penalty steers towards."""


class PPOPolicy(GradientPolicy):
    """Trains on `ppo_loss`, and adds advantages by GAE to each fragment."""

    config_sections: ClassVar[Sections] = (
        *A2CPolicy.config_sections,
        PPOPolicyConfig,
        EpochsConfig,
    )
    hyper_keys: tuple[str, ...] = (*A2CPolicy.hyper_keys, "clip_param", "vf_clip_param", "kl_coeff")
    needs_critic = True
    loss = ppo_loss
    weight_groups = value_weight_groups

    def postprocess_fragment(self, batch: SampleBatch) -> SampleBatch:
        return add_advantages(self, batch)

    def update_kl(self, sampled_kl: float) -> float:
        """Adapts the KL penalty to the last update's KL, and returns the new coefficient."""
        target = self.config["kl_target"]
        factor = 1.5 if sampled_kl > 2 * target else 0.5 if sampled_kl < target / 2 else 1.0
        if (coefficient := self.hyper.value("kl_coeff")) and not self.config["kl_coeff_schedule"]:
            # The floor keeps a long quiet spell from halving it beyond recovery.
            self.hyper["kl_coeff"] = max(factor * coefficient, _SMALLEST_KL_COEFF)
        return self.hyper.value("kl_coeff")
