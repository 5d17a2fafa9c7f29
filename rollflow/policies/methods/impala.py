"""IMPALA, which learns from batches that older weights sampled."""

from typing import Any, ClassVar

import numpy as np

from rollflow.batches import SampleBatch
from rollflow.core.settings import Positive, Section, Sections
from rollflow.policies.actor_critic import VTraceConfig, vtrace_targets
from rollflow.policies.methods.a2c import A2CPolicy
from rollflow.tensors import ops


class IMPALAPolicyConfig(Section):
    vtrace_clip_pg_rho_threshold: Positive = 1.0
    """IMPALA: the largest importance weight of a row in the policy's loss."""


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
        targets, advantages, log_ratios = vtrace_targets(self, batch, dist_inputs, values)
        limit = np.log(self.config["vtrace_clip_pg_rho_threshold"])
        weighted = ops.exp(ops.minimum(log_ratios, limit)) * advantages
        return {SampleBatch.VALUE_TARGETS: targets, SampleBatch.ADVANTAGES: weighted}
