"""Proximal policy optimisation (Schulman et al. 2017)."""

from collections.abc import Collection
from typing import Any

from rollflow.core.settings import Config
from rollflow.dataflow import LocalIterator
from rollflow.execution import (
    ConcatBatches,
    ParallelRollouts,
    SelectExperiences,
    StandardizeFields,
    StandardMetricsReporting,
    TrainOneStep,
    UpdateKL,
)
from rollflow.policies import PPOPolicy
from rollflow.policies.actor_critic import EpochsConfig
from rollflow.training.trainer import Trainer
from rollflow.workers import WorkerSet


def dataflow(
    workers: WorkerSet, config: Config, policies: Collection[str] | None = None
) -> LocalIterator[Any]:
    """PPO without its reporting stage. Gives `(batch, info)`."""
    config = PPOTrainer.with_defaults(config)
    return (
        ParallelRollouts(workers, mode="bulk_sync")
        .for_each(SelectExperiences(policies, workers.local_worker()))
        .combine(ConcatBatches(config["train_batch_size"]))
        .for_each(StandardizeFields(["advantages"]))
        .for_each(
            TrainOneStep(workers, policies, config["num_sgd_iter"], config["sgd_minibatch_size"])
        )
        .for_each(UpdateKL(workers))
    )


class PPOTrainer(Trainer):
    default_policy = PPOPolicy
    config_sections = (EpochsConfig,)

    @staticmethod
    def execution_plan(workers: WorkerSet, config: Config) -> LocalIterator[dict[str, Any]]:
        return StandardMetricsReporting(dataflow(workers, config), workers, config)


__all__ = ["PPOTrainer", "dataflow"]
