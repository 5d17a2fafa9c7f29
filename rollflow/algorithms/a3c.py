"""Asynchronous advantage actor-critic (Mnih et al. 2016)."""

from collections.abc import Collection
from typing import Any, ClassVar

from rollflow.core.settings import Config
from rollflow.dataflow import LocalIterator
from rollflow.execution import ApplyGradients, AsyncGradients, StandardMetricsReporting
from rollflow.policies import A2CPolicy
from rollflow.training.trainer import Trainer
from rollflow.workers import WorkerSet


def dataflow(
    workers: WorkerSet, config: Config, policies: Collection[str] | None = None
) -> LocalIterator[Any]:
    """Returns A3C's plan without its reporting stage. It gives None for each gradient applied."""
    return AsyncGradients(workers).for_each(ApplyGradients(workers, policies, update_all=False))


class A3CTrainer(Trainer):
    """Trains asynchronous advantage actor-critic (A3C), in which workers compute the gradients.

    It takes any action space. Its plan applies each worker's gradient as it arrives, and sends the
    new weights to that worker alone.
    """

    default_policy = A2CPolicy
    learns_from_fragments = True
    default_config: ClassVar[Config] = {
        "num_workers": 2,
        "rollout_fragment_length": 16,
        "timesteps_per_iteration": 4096,
        "lambda": 1.0,
        "entropy_coeff": 0.01,
        "lr": 2e-3,
    }

    @staticmethod
    def execution_plan(workers: WorkerSet, config: Config) -> LocalIterator[dict[str, Any]]:
        """Returns the results of `dataflow`."""
        return StandardMetricsReporting(dataflow(workers, config), workers, config)


__all__ = ["A3CTrainer", "dataflow"]
