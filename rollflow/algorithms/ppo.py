"""Proximal policy optimisation (Schulman et al. 2017)."""

from collections.abc import Collection
from typing import Any

from rollflow.core.settings import Config
from rollflow.dataflow import LocalIterator
from rollflow.execution import (
    CuriosityKey,
    EpochsConfig,
    ParallelRollouts,
    ShufflingConfig,
    StandardizeFields,
    StandardMetricsReporting,
    UpdateKL,
    sgd_epochs,
    train_batches,
)
from rollflow.policies import DualPPOPolicy, Policy, PPOPolicy
from rollflow.training.trainer import Trainer
from rollflow.workers import WorkerSet


def dataflow(
    workers: WorkerSet, config: Config, policies: Collection[str] | None = None
) -> LocalIterator[Any]:
    """Returns PPO's plan without its reporting stage. It gives `(batch, info)`."""
    config = PPOTrainer.with_defaults(config)
    return (
        train_batches(ParallelRollouts(workers, mode="bulk_sync"), workers, config, policies)
        .for_each(StandardizeFields(["advantages"]))
        .for_each(sgd_epochs(workers, config, policies))
        .for_each(UpdateKL(workers))
    )


class PPOTrainer(Trainer):
    """Trains proximal policy optimisation (PPO), an on-policy method with a clipped objective.

    It takes any action space. Its plan samples a batch from all workers, standardises the
    advantages, runs `num_sgd_iter` epochs of minibatch updates, and adapts the KL penalty.
    """

    default_policy = PPOPolicy
    config_sections = (EpochsConfig, ShufflingConfig, CuriosityKey)

    @classmethod
    def get_policy_class(cls, config: Config) -> type[Policy] | None:
        """Returns `DualPPOPolicy` for curiosity's dual mode, unless a subclass has its own."""
        is_dual = (config.get("curiosity") or {}).get("dual")
        return DualPPOPolicy if is_dual and cls.default_policy is PPOPolicy else None

    @staticmethod
    def execution_plan(workers: WorkerSet, config: Config) -> LocalIterator[dict[str, Any]]:
        """Returns the results of `dataflow`."""
        return StandardMetricsReporting(dataflow(workers, config), workers, config)


__all__ = ["PPOTrainer", "dataflow"]
