"""Trainers: a config, a set of workers and a plan, run alone or under Tune."""

from typing import TYPE_CHECKING

from rollflow.core.imports import lazy_exports
from rollflow.training.checkpoints.kept import KeptCheckpoints, best_checkpoint
from rollflow.training.checkpoints.policies import load_policy
from rollflow.training.config import with_common_config

if TYPE_CHECKING:
    from rollflow.training.trainer import Trainer, build_trainer

__all__ = [
    "KeptCheckpoints",
    "Trainer",
    "best_checkpoint",
    "build_trainer",
    "load_policy",
    "with_common_config",
]

__getattr__ = lazy_exports(__name__, {"trainer": ["Trainer", "build_trainer"]})
