"""Advantage actor-critic: the synchronous form of Mnih et al. 2016."""

from collections.abc import Collection
from typing import Any, ClassVar

from rollflow.core.settings import Config
from rollflow.dataflow import LocalIterator
from rollflow.execution import (
    ConcatBatches,
    ParallelRollouts,
    SelectExperiences,
    StandardMetricsReporting,
    TrainOneStep,
)
from rollflow.policies import A2CPolicy
from rollflow.training.trainer import Trainer
from rollflow.workers import WorkerSet
from rollflow.workers.policy_specs import count_steps_by


def dataflow(
    workers: WorkerSet, config: Config, policies: Collection[str] | None = None
) -> LocalIterator[Any]:
    """A2C without its reporting stage. Gives `(batch, info)`."""
    config = A2CTrainer.with_defaults(config)
    return (
        ParallelRollouts(workers, mode="bulk_sync")
        .for_each(SelectExperiences(policies, workers.local_worker()))
        .combine(ConcatBatches(config["train_batch_size"], count_steps_by(config)))
        .for_each(TrainOneStep(workers, policies))
    )


class A2CTrainer(Trainer):
    default_policy = A2CPolicy
    default_config: ClassVar[Config] = {
        "train_batch_size": 128,
        "timesteps_per_iteration": 2048,
        "lambda": 1.0,
        "entropy_coeff": 0.01,
    }

    @staticmethod
    def execution_plan(workers: WorkerSet, config: Config) -> LocalIterator[dict[str, Any]]:
        return StandardMetricsReporting(dataflow(workers, config), workers, config)


__all__ = ["A2CTrainer", "dataflow"]
