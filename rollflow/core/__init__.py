"""Errors, settings, saving objects and starting Ray. None of it is specific to RL."""

from rollflow.core.errors import CheckpointError, ConfigError, NonFiniteError, WorkerFailedError
from rollflow.core.ray_runtime import start_ray, stop_ray

__all__ = [
    "CheckpointError",
    "ConfigError",
    "NonFiniteError",
    "WorkerFailedError",
    "start_ray",
    "stop_ray",
]
