"""The policies of IMPALA and APPO, which learn from batches that older weights sampled."""

from typing import Any, ClassVar

import numpy as np

from rollflow.batches import SampleBatch, vtrace
from rollflow.batches.columns import standardized
from rollflow.core.settings import Positive, Section, Sections
from rollflow.policies.actor_critic import values_after
from rollflow.policies.methods.a2c import A2CPolicy
from rollflow.policies.methods.ppo import PPOPolicy


class VTraceConfig(Section):
    vtrace_clip_rho_threshold: Positive = 1.0
    """The largest importance weight of a row's own error in the value targets."""
    vtrace_clip_c_threshold: Positive = 1.0
    """The largest importance weight with which later errors are carried back."""


class IMPALAPolicyConfig(Section):
    vtrace_clip_pg_rho_threshold: Positive = 1.0
    """IMPALA: the largest importance weight of a row in the policy's loss."""


def _vtrace_of(
    policy: Any, batch: SampleBatch, dist_inputs: np.ndarray, values: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Value targets, unweighted advantages and log importance ratios.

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


class IMPALAPolicy(A2CPolicy):
    """A2C's loss on V-trace's targets and weighted advantages (Espeholt et al. 2018)."""

    config_sections: ClassVar[Sections] = (
        *A2CPolicy.config_sections,
        VTraceConfig,
        IMPALAPolicyConfig,
    )
    late_columns = (SampleBatch.VALUE_TARGETS, SampleBatch.ADVANTAGES)

    @classmethod
    def get_default_config(cls) -> dict[str, Any]:
        return {"lambda": 1.0}

    def postprocess_fragment(self, batch: SampleBatch) -> SampleBatch:
        return batch

    def compute_late_columns(
        self, batch: SampleBatch, dist_inputs: np.ndarray, values: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        targets, advantages, log_ratios = _vtrace_of(self, batch, dist_inputs, values)
        limit = np.log(self.config["vtrace_clip_pg_rho_threshold"])
        weighted = np.exp(np.minimum(log_ratios, limit)) * advantages
        return {SampleBatch.VALUE_TARGETS: targets, SampleBatch.ADVANTAGES: weighted}


class APPOPolicy(PPOPolicy):
    """PPO's loss on V-trace's targets and standardised advantages.

    The surrogate's ratio is to the policy that sampled the row, so it is the importance weight.
    """

    config_sections = (*PPOPolicy.config_sections, VTraceConfig)
    late_columns = (SampleBatch.VALUE_TARGETS, SampleBatch.ADVANTAGES)

    def postprocess_fragment(self, batch: SampleBatch) -> SampleBatch:
        return batch

    def compute_late_columns(
        self, batch: SampleBatch, dist_inputs: np.ndarray, values: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        targets, advantages, _ = _vtrace_of(self, batch, dist_inputs, values)
        return {
            SampleBatch.VALUE_TARGETS: targets,
            SampleBatch.ADVANTAGES: standardized(advantages),
        }
