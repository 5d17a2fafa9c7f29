"""Soft actor-critic (Haarnoja et al. 2018): DQN's plan, with another policy and soft targets."""

from collections.abc import Collection
from typing import Any, ClassVar

from rollflow.algorithms import dqn
from rollflow.core.settings import Config
from rollflow.dataflow import LocalIterator
from rollflow.execution import StandardMetricsReporting
from rollflow.policies import Policy, SACPolicy
from rollflow.workers import WorkerSet


def dataflow(
    workers: WorkerSet, config: Config, policies: Collection[str] | None = None
) -> LocalIterator[Any]:
    """Returns SAC's plan without its reporting stage. It gives `(batch, info)`."""
    return dqn.dataflow(workers, SACTrainer.with_defaults(config), policies)


class SACTrainer(dqn.DQNTrainer):
    """Trains soft actor-critic (SAC), with twin critics and a tuned temperature.

    It takes a bounded Box of actions. Its plan stores each step in a local replay buffer, learns
    from a replayed batch, and then makes a soft update of the target networks.
    """

    default_policy: ClassVar[type[Policy]] = SACPolicy
    default_config: ClassVar[Config] = {
        "rollout_fragment_length": 1,
        "train_batch_size": 256,
        "buffer_size": 1_000_000,
        "prioritized_replay": False,
        "target_network_update_freq": 0,
        "n_step": 1,
    }

    @staticmethod
    def execution_plan(workers: WorkerSet, config: Config) -> LocalIterator[dict[str, Any]]:
        """Returns the results of `dataflow`."""
        return StandardMetricsReporting(dataflow(workers, config), workers, config)


__all__ = ["SACTrainer", "dataflow"]
