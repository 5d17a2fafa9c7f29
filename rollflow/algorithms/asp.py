"""Approximate synchronous parallel training (Hsieh et al. 2017) over actor-critic workers."""

from collections.abc import Collection
from typing import Any, ClassVar, Literal

from rollflow.algorithms.easgd import LOCAL_TRAINING_DEFAULTS, LocalTrainingConfig
from rollflow.core.settings import Config, Count, NonNegative, Section
from rollflow.dataflow import LocalIterator
from rollflow.execution import (
    ASPUpdateLearnerWeights,
    AsyncConfig,
    LocalTrainOneStep,
    StandardMetricsReporting,
)
from rollflow.policies import A2CPolicy
from rollflow.training.trainer import Trainer
from rollflow.workers import WorkerSet


class ASPConfig(Section):
    significance_threshold: NonNegative = 0.1
    """A change is sent once it is more than this share of the weight's size."""
    significance_by: Literal["parameter", "tensor"] = "parameter"
    """What is compared and sent. For `tensor`, sizes are L2 norms."""
    significance_decay: bool = False
    """Divides the threshold by the root of the worker's number of updates."""
    max_staleness: Count = 50
    """A worker this many updates ahead of the slowest is held."""


def dataflow(
    workers: WorkerSet, config: Config, policies: Collection[str] | None = None
) -> LocalIterator[Any]:
    """Returns ASP's plan without its reporting stage. It gives each worker's `info`."""
    config = ASPTrainer.with_defaults(config)
    updates = LocalTrainOneStep(
        workers,
        config["num_sgd_iter"],
        config["sgd_minibatch_size"],
        config["significance_threshold"],
        per_tensor=config["significance_by"] == "tensor",
        decaying=config["significance_decay"],
        standardize_fields=["advantages"],
        policies=policies,
    )
    staleness = config["max_staleness"]
    return (
        updates.gather_async(config["max_requests_in_flight_per_worker"])
        .zip_with_source_actor()
        .for_each(ASPUpdateLearnerWeights(workers, max_staleness=staleness, policies=policies))
    )


class ASPTrainer(Trainer):
    """Trains actor-critic workers by approximate synchronous parallel (ASP) updates.

    It takes any action space. In its plan, each worker learns on its own weights and sends only its
    significant changes, which the driver applies and passes on to the other workers.
    """

    default_policy = A2CPolicy
    learns_from_fragments = True
    config_sections = (AsyncConfig, LocalTrainingConfig, ASPConfig)
    default_config: ClassVar[Config] = {
        **LOCAL_TRAINING_DEFAULTS,
        # The workers' changes add up. With larger steps or less entropy, a run now and then stalls.
        "lr": 5e-4,
        "rollout_fragment_length": 16,
        "entropy_coeff": 0.05,
    }

    @staticmethod
    def execution_plan(workers: WorkerSet, config: Config) -> LocalIterator[dict[str, Any]]:
        """Returns the results of `dataflow`."""
        return StandardMetricsReporting(dataflow(workers, config), workers, config)


__all__ = ["ASPTrainer", "dataflow"]
