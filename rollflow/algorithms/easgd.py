"""Elastic averaging SGD (Zhang et al. 2015) over actor-critic workers."""

from collections.abc import Collection
from typing import Annotated, Any, ClassVar

from pydantic import Field

from rollflow.core.settings import Config, Count, CountOrZero, Positive, Section, Size
from rollflow.dataflow import LocalIterator
from rollflow.execution import (
    AsyncConfig,
    EASGDUpdateLearnerWeights,
    LocalTrainOneStep,
    StandardMetricsReporting,
)
from rollflow.policies import A2CPolicy
from rollflow.training.trainer import Trainer
from rollflow.workers import WorkerSet

LOCAL_TRAINING_DEFAULTS: Config = {
    "num_workers": 2,
    "rollout_fragment_length": 10,
    "timesteps_per_iteration": 4096,
    "lambda": 1.0,
    "entropy_coeff": 0.01,
    "grad_clip": 40,
}


class LocalTrainingConfig(Section):
    num_sgd_iter: Size = 1
    """A worker's epochs over each of its fragments."""
    sgd_minibatch_size: CountOrZero = 0
    """Rows per gradient step. 0 is the whole fragment."""


class EASGDConfig(Section):
    moving_rate: Annotated[Positive, Field(le=1)] = 0.9
    """Over `num_workers`: the share of their difference by which a worker and the centre move."""
    broadcast_interval: Count = 20
    """A worker's updates between its exchanges with the centre."""


def dataflow(
    workers: WorkerSet, config: Config, policies: Collection[str] | None = None
) -> LocalIterator[Any]:
    """Returns EASGD's plan without its reporting stage. It gives each worker's `info`."""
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
    """Trains actor-critic workers by elastic averaging SGD (EASGD).

    It takes any action space. In its plan, each worker learns on its own weights. At intervals,
    those weights and the driver's move towards each other.
    """

    default_policy = A2CPolicy
    learns_from_fragments = True
    config_sections = (AsyncConfig, LocalTrainingConfig, EASGDConfig)
    default_config: ClassVar[Config] = {**LOCAL_TRAINING_DEFAULTS, "lr": 2e-3}

    @staticmethod
    def execution_plan(workers: WorkerSet, config: Config) -> LocalIterator[dict[str, Any]]:
        """Returns the results of `dataflow`."""
        return StandardMetricsReporting(dataflow(workers, config), workers, config)


__all__ = ["EASGDTrainer", "dataflow"]
