"""Advantage actor-critic (Mnih et al. 2016)."""

from typing import ClassVar

from rollflow.batches.sample_batch import SampleBatch
from rollflow.core.settings import Sections
from rollflow.losses.actor_critic import a2c_loss
from rollflow.policies.actor_critic import ActorCriticConfig, add_advantages, value_weight_groups
from rollflow.policies.config import PolicyConfig
from rollflow.policies.gradient_policy import GradientPolicy


class A2CPolicy(GradientPolicy):
    """Trains on `a2c_loss`, and adds advantages by GAE to each fragment."""

    config_sections: ClassVar[Sections] = (PolicyConfig, ActorCriticConfig)
    hyper_keys: tuple[str, ...] = ("vf_loss_coeff", "entropy_coeff", "vf_lr")
    needs_critic = True
    loss = a2c_loss
    weight_groups = value_weight_groups

    def postprocess_fragment(self, batch: SampleBatch) -> SampleBatch:
        return add_advantages(self, batch)
