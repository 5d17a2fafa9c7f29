"""V-MPO (Song et al. 2020). The acting policy stays fixed for all the updates on a batch."""

from collections.abc import Collection
from typing import Any, ClassVar

from rollflow.core.settings import Config
from rollflow.dataflow import LocalIterator
from rollflow.execution import (
    CuriosityKey,
    EpochsConfig,
    ParallelRollouts,
    ShufflingConfig,
    StandardMetricsReporting,
    sgd_epochs,
    train_batches,
)
from rollflow.policies import VMPOPolicy
from rollflow.training.trainer import Trainer
from rollflow.workers import WorkerSet


def dataflow(
    workers: WorkerSet, config: Config, policies: Collection[str] | None = None
) -> LocalIterator[Any]:
    """Returns V-MPO's plan without its reporting stage. It gives `(batch, info)`."""
    config = VMPOTrainer.with_defaults(config)
    batches = train_batches(ParallelRollouts(workers), workers, config, policies)
    return batches.for_each(sgd_epochs(workers, config, policies))


class VMPOTrainer(Trainer):
    """Trains V-MPO, which fits the policy to its better actions within a trust region.

    It takes any action space. Its plan samples a batch from all workers, runs `num_sgd_iter` epochs
    of minibatch updates, and then sends the new weights back.
    """

    default_policy = VMPOPolicy
    config_sections = (EpochsConfig, ShufflingConfig, CuriosityKey)
    default_config: ClassVar[Config] = {"train_batch_size": 1024, "num_sgd_iter": 4, "lambda": 0.95}

    @staticmethod
    def execution_plan(workers: WorkerSet, config: Config) -> LocalIterator[dict[str, Any]]:
        """Returns the results of `dataflow`."""
        return StandardMetricsReporting(dataflow(workers, config), workers, config)


__all__ = ["VMPOTrainer", "dataflow"]
