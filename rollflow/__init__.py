"""Reinforcement-learning algorithms as execution plans."""

from typing import TYPE_CHECKING

from rollflow.core import CheckpointError, ConfigError, NonFiniteError, WorkerFailedError, start_ray
from rollflow.core.imports import lazy_exports

if TYPE_CHECKING:
    from rollflow.batches import DEFAULT_POLICY_ID, MultiAgentBatch, SampleBatch
    from rollflow.envs import register_env
    from rollflow.results.frames import load_results
    from rollflow.training import Trainer, build_trainer, load_policy, with_common_config
    from rollflow.workers import Callbacks, PolicySpec

__version__ = "0.1.0"

__all__ = [
    "DEFAULT_POLICY_ID",
    "Callbacks",
    "CheckpointError",
    "ConfigError",
    "MultiAgentBatch",
    "NonFiniteError",
    "PolicySpec",
    "SampleBatch",
    "Trainer",
    "WorkerFailedError",
    "build_trainer",
    "load_policy",
    "load_results",
    "register_env",
    "start_ray",
    "with_common_config",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "batches": ["DEFAULT_POLICY_ID", "MultiAgentBatch", "SampleBatch"],
        "envs": ["register_env"],
        "results.frames": ["load_results"],
        "training": ["Trainer", "build_trainer", "load_policy", "with_common_config"],
        "workers": ["Callbacks", "PolicySpec"],
    },
)
