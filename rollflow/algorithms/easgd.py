"""Elastic averaging SGD (Zhang et al. 2015) over actor-critic workers."""

from collections.abc import Collection
from typing import Annotated, Any, ClassVar

from pydantic import Field

from rollflow.algorithms.sections import LOCAL_TRAINING_DEFAULTS, AsyncConfig, LocalTrainingConfig
from rollflow.core.settings import Config, Count, Positive, Section
from rollflow.dataflow import LocalIterator
from rollflow.execution import (
    EASGDUpdateLearnerWeights,
    LocalTrainOneStep,
    StandardMetricsReporting,
)
from rollflow.policies import A2CPolicy
from rollflow.training.trainer import Trainer
from rollflow.workers import WorkerSet


class EASGDConfig(Section):
    moving_rate: Annotated[Positive, Field(le=1)] = 0.9
    """Over `num_workers`: the share of their difference by which a worker and the centre move."""
    broadcast_interval: Count = 20
    """A worker's updates between its exchanges with the centre."""


def dataflow(
    workers: WorkerSet, config: Config, policies: Collection[str] | None = None
) -> LocalIterator[Any]:
    """EASGD without its reporting stage. Gives each worker's `info`."""
    config = EASGDTrainer.with_defaults(config)
    sizes = config["num_sgd_iter"], config["sgd_minibatch_size"]
    exchange = EASGDUpdateLearnerWeights(
        workers, config["moving_rate"], None, config["broadcast_interval"], policies=policies
    )
    return (
        LocalTrainOneStep(workers, *sizes, standardize_fields=["advantages"], policies=policies)
        .gather_async(config["max_requests_in_flight_per_worker"])
        .zip_with_source_actor()
        .for_each(exchange)
    )


class EASGDTrainer(Trainer):
    default_policy = A2CPolicy
    learns_from_fragments = True
    config_sections = (AsyncConfig, LocalTrainingConfig, EASGDConfig)
    default_config: ClassVar[Config] = {**LOCAL_TRAINING_DEFAULTS, "lr": 2e-3}

    @staticmethod
    def execution_plan(workers: WorkerSet, config: Config) -> LocalIterator[dict[str, Any]]:
        return StandardMetricsReporting(dataflow(workers, config), workers, config)


__all__ = ["EASGDTrainer", "dataflow"]
