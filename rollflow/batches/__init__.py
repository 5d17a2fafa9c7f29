"""Batches of experience, stored as columns, and the returns computed over them."""

from rollflow.batches.replay.buffer import MultiAgentReplayBuffer
from rollflow.batches.replay.hindsight import Hindsight
from rollflow.batches.returns import (
    compute_advantages,
    discounted_sums,
    generalized_advantages,
    n_step_transitions,
    vtrace,
)
from rollflow.batches.sample_batch import (
    DEFAULT_POLICY_ID,
    Batch,
    MultiAgentBatch,
    SampleBatch,
    concat_samples,
    per_policy,
)

__all__ = [
    "DEFAULT_POLICY_ID",
    "Batch",
    "Hindsight",
    "MultiAgentBatch",
    "MultiAgentReplayBuffer",
    "SampleBatch",
    "compute_advantages",
    "concat_samples",
    "discounted_sums",
    "generalized_advantages",
    "n_step_transitions",
    "per_policy",
    "vtrace",
]
