"""The stages that the on-policy algorithms have between sampling and learning."""

from collections.abc import Collection
from typing import Any

from rollflow.core.errors import ConfigError
from rollflow.core.settings import Config, Section
from rollflow.curiosity import read_curiosity
from rollflow.dataflow import LocalIterator
from rollflow.execution import ConcatBatches, Curiosity, MultiGPUTrainOneStep, SelectExperiences
from rollflow.execution.train_ops import OnPolicies
from rollflow.workers import WorkerSet
from rollflow.workers.policy_specs import count_steps_by


class CuriosityKey(Section):
    curiosity: dict[str, Any] | None = None
    """Adds a [bonus](research.md#curiosity) to the rewards: `{"type": "rnd"}`, and its settings."""

    @classmethod
    def read(cls, config: Config, prefix: str = "") -> dict[str, Any]:
        settings = super().read(config, prefix)
        if settings["curiosity"]:
            read_curiosity(settings["curiosity"])
        return settings


class ShufflingConfig(Section):
    shuffle_sequences: bool = True
    """Whether each epoch takes the rows in a new order."""


def train_batches(
    fragments: LocalIterator[Any],
    workers: WorkerSet,
    config: Config,
    policies: Collection[str] | None,
) -> LocalIterator[Any]:
    """The trained policies' rows, joined into batches, with the bonus that `curiosity` asks for."""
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
    workers: WorkerSet, config: Config, policies: Collection[str] | None
) -> MultiGPUTrainOneStep:
    keys = ("sgd_minibatch_size", "num_sgd_iter", "num_gpus", "_fake_gpus", "shuffle_sequences")
    return MultiGPUTrainOneStep(workers, policies=policies, **{key: config[key] for key in keys})
