"""The algorithms for logged data. They share a plan: DQN's, with a dataset as its `input`.

Episodes stream through the replay buffer, which mixes them, so a dataset need not fit in memory.
"""

from collections.abc import Collection
from typing import Any, ClassVar

from rollflow.algorithms import dqn
from rollflow.core.errors import ConfigError
from rollflow.core.settings import Config, Sections
from rollflow.dataflow import LocalIterator
from rollflow.execution import (
    OnPolicies,
    ReplayConfig,
    StandardMetricsReporting,
    TrainOneStep,
    UpdatesConfig,
)
from rollflow.offline.config import SAMPLER, shares_of
from rollflow.policies import (
    BCPolicy,
    CQLPolicy,
    DiscreteCQLPolicy,
    IQLPolicy,
    MARWILPolicy,
    Policy,
)
from rollflow.training.trainer import Trainer
from rollflow.workers import WorkerSet


def dataflow(
    workers: WorkerSet, config: Config, policies: Collection[str] | None = None
) -> LocalIterator[Any]:
    """Returns the plan without its reporting stage. It gives `(batch, info)`."""
    config = {"target_network_update_freq": 0, **BCTrainer.with_defaults(config)}
    if any(hasattr(p, "target_network") for p in OnPolicies(workers, policies).chosen().values()):
        return dqn.dataflow(workers, config, policies)
    train = TrainOneStep(workers, policies, 1, config["train_batch_size"], sync_weights=False)
    return dqn.dataflow(workers, config, policies, [train])


class _OfflineTrainer(Trainer):
    config_sections: ClassVar[Sections] = (ReplayConfig,)
    learns_from_replay = True
    default_config: ClassVar[Config] = {
        "rollout_fragment_length": 256,
        "train_batch_size": 256,
        "training_intensity": 8,
        "buffer_size": 100_000,
        "learning_starts": 10_000,
        "prioritized_replay": False,
        "timesteps_per_iteration": 16_384,
    }

    @classmethod
    def validate_config(cls, config: dict[str, Any]) -> None:
        """Refuses a run that has no dataset."""
        if all(source == SAMPLER for source, _ in shares_of(config["input"])):
            raise ConfigError(f"{cls.__name__} learns from logged data. Name it in 'input'.")

    @staticmethod
    def execution_plan(workers: WorkerSet, config: Config) -> LocalIterator[dict[str, Any]]:
        """Returns the results of `dataflow`."""
        return StandardMetricsReporting(dataflow(workers, config), workers, config)


class BCTrainer(_OfflineTrainer):
    """Trains a policy to take the logged actions, by behaviour cloning (BC).

    It takes any action space. Its plan streams the dataset that `input` names through a replay
    buffer, and takes a gradient step on each replayed batch.
    """

    default_policy: ClassVar[type[Policy]] = BCPolicy


class MARWILTrainer(_OfflineTrainer):
    """Trains MARWIL, which clones logged actions with more weight on those of high advantage.

    It takes any action space. Its plan streams the dataset that `input` names through a replay
    buffer, and takes a gradient step on each replayed batch.
    """

    default_policy: ClassVar[type[Policy]] = MARWILPolicy


class CQLTrainer(_OfflineTrainer):
    """Trains conservative Q-learning (CQL): SAC with a penalty on the value of unlogged actions.

    It takes a bounded Box of actions. Its plan streams the dataset that `input` names through a
    replay buffer, learns from replayed batches, and updates the target networks.
    """

    default_policy: ClassVar[type[Policy]] = CQLPolicy
    config_sections: ClassVar[Sections] = (ReplayConfig, UpdatesConfig)
    default_config: ClassVar[Config] = {"target_network_update_freq": 0}


class DiscreteCQLTrainer(_OfflineTrainer):
    """Trains conservative Q-learning (CQL): DQN with a penalty on the value of unlogged actions.

    It takes Discrete actions. Its plan streams the dataset that `input` names through a replay
    buffer, learns from replayed batches, and updates the target network.
    """

    default_policy: ClassVar[type[Policy]] = DiscreteCQLPolicy
    config_sections: ClassVar[Sections] = (ReplayConfig, UpdatesConfig)
    default_config: ClassVar[Config] = {"target_network_update_freq": 4096, "min_q_weight": 1.0}


class IQLTrainer(_OfflineTrainer):
    """Trains implicit Q-learning (IQL), which values the better logged actions and clones them.

    It takes any action space, but no model with a memory. Its plan streams the dataset that `input`
    names through a replay buffer, learns from replayed batches, and updates the target networks.
    """

    default_policy: ClassVar[type[Policy]] = IQLPolicy
    config_sections: ClassVar[Sections] = (ReplayConfig, UpdatesConfig)
    default_config: ClassVar[Config] = {"target_network_update_freq": 0}


__all__ = [
    "BCTrainer",
    "CQLTrainer",
    "DiscreteCQLTrainer",
    "IQLTrainer",
    "MARWILTrainer",
    "dataflow",
]
