"""The lookahead agent (Kohler and Platt 2022) on the continuous trainer."""

from collections.abc import Collection
from typing import Any, ClassVar

from rollflow.algorithms import continuous
from rollflow.core.settings import Config
from rollflow.dataflow import LocalIterator
from rollflow.policies import LookaheadPolicy
from rollflow.workers import WorkerSet


def dataflow(
    workers: WorkerSet, config: Config, policies: Collection[str] | None = None
) -> LocalIterator[Any]:
    """Returns Lookahead's plan without its reporting stage.

    It gives `(batch, info)` at each publication.
    """
    return continuous.dataflow(workers, LookaheadTrainer.with_defaults(config), policies)


class LookaheadTrainer(continuous.ContinuousTrainer):
    """Trains an agent that looks one step ahead with a learned forward model before it acts.

    It takes Discrete actions, and observes a Box of floats or a grid of classes. It runs the plan
    of `ContinuousTrainer`, which fills a replay actor and learns from it concurrently.
    """

    default_policy = LookaheadPolicy
    default_config: ClassVar[Config] = {"epsilon_timesteps": 4000}


__all__ = ["LookaheadTrainer", "dataflow"]
