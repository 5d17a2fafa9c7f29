"""The stages that on-policy algorithms share, and the config keys that those read."""

from collections.abc import Collection
from typing import Any

from rollflow.core.errors import ConfigError
from rollflow.core.settings import Config, Section
from rollflow.curiosity import read_curiosity
from rollflow.dataflow import LocalIterator
from rollflow.execution.common import OnPolicies
from rollflow.execution.curiosity_ops import Curiosity
from rollflow.execution.multi_gpu import MultiGPUTrainOneStep
from rollflow.execution.rollout_ops import ConcatBatches, SelectExperiences
from rollflow.learning.placement import ON_THE_CPU
from rollflow.policies.actor_critic import EpochsConfig
from rollflow.workers import WorkerSet
from rollflow.workers.policy_specs import count_steps_by


class CuriosityKey(Section):
    """The config key with which `train_batches` adds a curiosity bonus."""

    curiosity: dict[str, Any] | None = None
    """Adds a [bonus](research.md#curiosity) to the rewards: `{"type": "rnd"}`, and its settings."""

    @classmethod
    def read(cls, config: Config, prefix: str = "") -> dict[str, Any]:
        """Returns the key, after checking the settings inside it too."""
        settings = super().read(config, prefix)
        if settings["curiosity"]:
            read_curiosity(settings["curiosity"])
        return settings


class ShufflingConfig(Section):
    """The config key that `sgd_epochs` reads besides those of `EpochsConfig`."""

    shuffle_sequences: bool = True
    """Whether each epoch takes the rows in a new order."""


def train_batches(
    fragments: LocalIterator[Any],
    workers: WorkerSet,
    config: Config,
    policies: Collection[str] | None = None,
) -> LocalIterator[Any]:
    """Joins the rows of `policies` in `fragments` into batches of `config["train_batch_size"]`.

    It adds the bonus that `config["curiosity"]` asks for, and refuses an off-policy policy.
    """
    for name, policy in OnPolicies(workers, policies).chosen().items():
        if policy.learns_from_replay:
            raise ConfigError(
                f"The policy {name!r} is a {type(policy).__name__}, which learns from replay. "
                "Leave it out of 'policies_to_train', or give it a dataflow of its own, as "
                "examples/two_algorithms.py does."
            )
    batches = fragments.for_each(SelectExperiences(policies, workers.local_worker())).combine(
        ConcatBatches(config["train_batch_size"], count_steps_by(config))
    )
    if config.get("curiosity"):
        return batches.for_each(Curiosity(workers, policies=policies, **config["curiosity"]))
    return batches


def sgd_epochs(
    workers: WorkerSet, config: Config, policies: Collection[str] | None = None
) -> MultiGPUTrainOneStep:
    """Returns the `MultiGPUTrainOneStep` that a trainer's config describes."""
    config = {**ON_THE_CPU, **config, **EpochsConfig.read(config), **ShufflingConfig.read(config)}
    keys = ("sgd_minibatch_size", "num_sgd_iter", "num_gpus", "_fake_gpus", "shuffle_sequences")
    return MultiGPUTrainOneStep(workers, policies=policies, **{key: config[key] for key in keys})
