"""DDPG (Lillicrap et al. 2016): TD3 with one critic, no delay and no noise on the target."""

from collections.abc import Collection
from typing import Any, ClassVar

from rollflow.algorithms import td3
from rollflow.core.settings import Config
from rollflow.dataflow import LocalIterator
from rollflow.workers import WorkerSet


def dataflow(
    workers: WorkerSet, config: Config, policies: Collection[str] | None = None
) -> LocalIterator[Any]:
    """Returns DDPG's plan without its reporting stage. It gives `(batch, info)`."""
    return td3.dataflow(workers, DDPGTrainer.with_defaults(config), policies)


class DDPGTrainer(td3.TD3Trainer):
    """Trains DDPG, which is TD3 with one critic, no delay and no noise on the target's action.

    It takes a bounded Box of actions. Its plan stores each step in a replay buffer, and then
    updates the critic, the actor and the target networks on a replayed batch.
    """

    default_config: ClassVar[Config] = {
        "twin_q": False,
        "policy_delay": 1,
        "target_noise": 0,
        "noise_type": "ornstein_uhlenbeck",
    }


__all__ = ["DDPGTrainer", "dataflow"]
