"""Asynchronous PPO, which learns from batches that older weights sampled."""

import numpy as np

from rollflow.batches.columns import standardized
from rollflow.batches.sample_batch import SampleBatch
from rollflow.policies.actor_critic import VTraceConfig, vtrace_targets
from rollflow.policies.methods.ppo import PPOPolicy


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
        targets, advantages, _ = vtrace_targets(self, batch, dist_inputs, values)
        return {
            SampleBatch.VALUE_TARGETS: targets,
            SampleBatch.ADVANTAGES: standardized(advantages),
        }
