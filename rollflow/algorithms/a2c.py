"""Advantage actor-critic: the synchronous form of Mnih et al. 2016."""

from collections.abc import Collection
from typing import Any, ClassVar

from rollflow.core.settings import Config
from rollflow.dataflow import LocalIterator
from rollflow.execution import (
    CuriosityKey,
    ParallelRollouts,
    StandardMetricsReporting,
    TrainOneStep,
    train_batches,
)
from rollflow.policies import A2CPolicy
from rollflow.training.trainer import Trainer
from rollflow.workers import WorkerSet


def dataflow(
    workers: WorkerSet, config: Config, policies: Collection[str] | None = None
) -> LocalIterator[Any]:
    """Returns A2C's plan without its reporting stage. It gives `(batch, info)`."""
    config = A2CTrainer.with_defaults(config)
    batches = train_batches(ParallelRollouts(workers, mode="bulk_sync"), workers, config, policies)
    return batches.for_each(TrainOneStep(workers, policies))


class A2CTrainer(Trainer):
    """Trains advantage actor-critic (A2C), the simplest on-policy baseline.

    It takes any action space. Its plan samples a batch from all workers, takes one gradient step on
    it, and sends the new weights back.
    """

    default_policy = A2CPolicy
    config_sections = (CuriosityKey,)
    default_config: ClassVar[Config] = {
        "train_batch_size": 128,
        "timesteps_per_iteration": 2048,
        "lambda": 1.0,
        "entropy_coeff": 0.01,
    }

    @staticmethod
    def execution_plan(workers: WorkerSet, config: Config) -> LocalIterator[dict[str, Any]]:
        """Returns the results of `dataflow`."""
        return StandardMetricsReporting(dataflow(workers, config), workers, config)


__all__ = ["A2CTrainer", "dataflow"]
