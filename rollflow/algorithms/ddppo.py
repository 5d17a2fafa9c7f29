"""Decentralised distributed PPO (Wijmans et al. 2020): the workers learn, and all-reduce."""

import math
from collections.abc import Collection
from typing import Any, ClassVar

from rollflow.core.errors import ConfigError
from rollflow.core.settings import Config
from rollflow.dataflow import LocalIterator
from rollflow.execution import (
    AllReduceTraining,
    ConcatBatches,
    EpochsConfig,
    ParallelRollouts,
    SelectExperiences,
    StandardizeFields,
    StandardMetricsReporting,
    UpdateKL,
    count_steps_by,
)
from rollflow.learning.placement import Placement
from rollflow.policies import PPOPolicy
from rollflow.training.trainer import Trainer
from rollflow.workers import WorkerSet


def dataflow(
    workers: WorkerSet, config: Config, policies: Collection[str] | None = None
) -> LocalIterator[Any]:
    """Returns DD-PPO's plan without its reporting stage.

    It gives `info`. The config's sizes are for all workers.
    """
    config = DDPPOTrainer.with_defaults(config)
    share = len(workers.sampling_workers())
    size = math.ceil(config["train_batch_size"] / share)
    trained = workers.local_worker().policies_to_train if policies is None else policies
    batches = (
        ParallelRollouts(workers, mode="raw")
        .for_each(SelectExperiences(trained))
        .combine(ConcatBatches(size, count_steps_by(config)))
        .for_each(StandardizeFields(["advantages"]))
    )
    return AllReduceTraining(
        batches,
        workers,
        num_sgd_iter=config["num_sgd_iter"],
        sgd_minibatch_size=math.ceil(config["sgd_minibatch_size"] / share),
        policies=policies,
    ).for_each(UpdateKL(workers))


class DDPPOTrainer(Trainer):
    """Trains decentralised distributed PPO (DD-PPO), which has no central learner.

    It takes any action space, and runs on PyTorch only. In its plan, each worker runs PPO's epochs
    on its own samples, and the workers average every gradient by all-reduce.
    """

    default_policy = PPOPolicy
    default_config: ClassVar[Config] = {"num_workers": 2}
    config_sections = (EpochsConfig,)

    @classmethod
    def validate_config(cls, config: dict[str, Any]) -> None:
        """Refuses a framework, or numbers of workers and GPUs, that cannot all-reduce."""
        if config["framework"] != "torch":
            raise ConfigError(
                "DD-PPO is PyTorch only, since it all-reduces with torch.distributed. "
                "Set framework='torch', or use PPO with 'num_gpus'."
            )
        if not config["num_workers"]:
            raise ConfigError("DD-PPO learns on its workers. Set 'num_workers' to 2 or more.")
        if config["num_gpus"]:
            raise ConfigError("DD-PPO's driver does not learn. Set 'num_gpus_per_worker' instead.")
        if config["num_gpus_per_worker"] % 1 and not config["_fake_gpus"]:
            raise ConfigError(
                "NCCL needs a whole GPU for each worker. Raise 'num_gpus_per_worker'."
            )
        towers = config["num_workers"] * Placement.of(config["num_gpus_per_worker"]).towers
        if config["sgd_minibatch_size"] < towers:
            raise ConfigError(
                f"'sgd_minibatch_size' is shared among all workers, which have {towers} towers. "
                f"Raise it to {towers} or more."
            )

    @staticmethod
    def execution_plan(workers: WorkerSet, config: Config) -> LocalIterator[dict[str, Any]]:
        """Returns the results of `dataflow`."""
        return StandardMetricsReporting(dataflow(workers, config), workers, config)


__all__ = ["DDPPOTrainer", "dataflow"]
