"""Proximal policy optimisation (Schulman et al. 2017)."""

from collections.abc import Collection
from typing import Any

from rollflow.core.settings import Config, Section
from rollflow.dataflow import LocalIterator
from rollflow.execution import (
    ConcatBatches,
    MultiGPUTrainOneStep,
    ParallelRollouts,
    SelectExperiences,
    StandardizeFields,
    StandardMetricsReporting,
    UpdateKL,
)
from rollflow.policies import PPOPolicy
from rollflow.policies.actor_critic import EpochsConfig
from rollflow.training.trainer import Trainer
from rollflow.workers import WorkerSet
from rollflow.workers.policy_specs import count_steps_by


class ShufflingConfig(Section):
    shuffle_sequences: bool = True
    """Whether each epoch takes the rows in a new order."""


def dataflow(
    workers: WorkerSet, config: Config, policies: Collection[str] | None = None
) -> LocalIterator[Any]:
    """PPO without its reporting stage. Gives `(batch, info)`."""
    config = PPOTrainer.with_defaults(config)
    return (
        ParallelRollouts(workers, mode="bulk_sync")
        .for_each(SelectExperiences(policies, workers.local_worker()))
        .combine(ConcatBatches(config["train_batch_size"], count_steps_by(config)))
        .for_each(StandardizeFields(["advantages"]))
        .for_each(
            MultiGPUTrainOneStep(
                workers,
                sgd_minibatch_size=config["sgd_minibatch_size"],
                num_sgd_iter=config["num_sgd_iter"],
                num_gpus=config["num_gpus"],
                _fake_gpus=config["_fake_gpus"],
                shuffle_sequences=config["shuffle_sequences"],
                policies=policies,
            )
        )
        .for_each(UpdateKL(workers))
    )


class PPOTrainer(Trainer):
    default_policy = PPOPolicy
    config_sections = (EpochsConfig, ShufflingConfig)

    @staticmethod
    def execution_plan(workers: WorkerSet, config: Config) -> LocalIterator[dict[str, Any]]:
        return StandardMetricsReporting(dataflow(workers, config), workers, config)


__all__ = ["PPOTrainer", "dataflow"]
