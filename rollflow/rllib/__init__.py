"""Plans over RLlib's old-stack workers and policies. It needs the `rllib` extra."""

from rollflow.batches.sample_batch import from_rllib
from rollflow.rllib.policy import RLlibPolicy, to_rllib
from rollflow.rllib.worker import RLlibWorker, adapt_workers

__all__ = ["RLlibPolicy", "RLlibWorker", "adapt_workers", "from_rllib", "to_rllib"]
