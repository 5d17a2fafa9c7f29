"""Asynchronous PPO: IMPALA's plan, with PPO's loss and a few epochs on each batch."""

from collections.abc import Collection
from typing import Any, ClassVar

from rollflow.algorithms import impala
from rollflow.core.settings import Config
from rollflow.dataflow import LocalIterator
from rollflow.execution import StandardMetricsReporting, UpdateKL
from rollflow.policies import APPOPolicy
from rollflow.workers import WorkerSet


def dataflow(
    workers: WorkerSet, config: Config, policies: Collection[str] | None = None
) -> LocalIterator[Any]:
    """Returns APPO's plan without its reporting stage.

    It starts the learner thread, and gives each `info`.
    """
    config = APPOTrainer.with_defaults(config)
    return impala.dataflow(workers, config, policies).for_each(UpdateKL(workers))


class APPOTrainer(impala.IMPALATrainer):
    """Trains asynchronous PPO (APPO), which is IMPALA with PPO's clipped loss.

    It takes any action space. In its plan, workers sample without waiting, while a thread runs
    several epochs on each batch of their fragments.
    """

    default_policy = APPOPolicy
    default_config: ClassVar[Config] = {
        "rollout_fragment_length": 32,
        "train_batch_size": 512,
        "sgd_minibatch_size": 256,
        "num_sgd_iter": 4,
        "entropy_coeff": 0.0,
        "lr": 1e-3,
    }

    @staticmethod
    def execution_plan(workers: WorkerSet, config: Config) -> LocalIterator[dict[str, Any]]:
        """Returns the results of `dataflow`."""
        return StandardMetricsReporting(dataflow(workers, config), workers, config)


__all__ = ["APPOTrainer", "dataflow"]
