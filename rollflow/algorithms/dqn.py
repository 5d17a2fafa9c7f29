"""Deep Q-learning (Mnih et al. 2015): one branch stores what is sampled, and one replays it."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar

from rollflow.core.settings import Config, Sections
from rollflow.dataflow import LocalIterator
from rollflow.execution import (
    Concurrently,
    ParallelRollouts,
    Replay,
    ReplayConfig,
    SelectExperiences,
    StandardMetricsReporting,
    StoreToReplayBuffer,
    SyncWeights,
    TrainingIntensity,
    TrainOneStep,
    UpdatePriorities,
    UpdatesConfig,
    make_buffer,
    target_updates,
)
from rollflow.policies import DQNPolicy, Policy
from rollflow.training.trainer import Trainer
from rollflow.workers import WorkerSet


def dataflow(
    workers: WorkerSet,
    config: Config,
    policies: Collection[str] | None = None,
    updates: Sequence[Callable[[Any], Any]] | None = None,
    *,
    buffer: Any = None,
    before_learning: Callable[[Any], Any] | None = None,
) -> LocalIterator[Any]:
    """Returns DQN's plan without its reporting stage. It gives `(batch, info)`.

    `updates` are the operators that each replayed batch goes through, in place of DQN's own. The
    first must return `(batch, info)`. `before_learning` may change each batch before that, and
    `buffer` takes the place of the one that the config describes.
    """
    config = DQNTrainer.with_defaults(config)
    buffer = make_buffer(workers, config, policies) if buffer is None else buffer
    intensity = TrainingIntensity(config["training_intensity"])
    storing = (
        intensity.sampled(ParallelRollouts(workers).for_each(SyncWeights(workers, policies)))
        .for_each(SelectExperiences(policies, workers.local_worker()))
        .for_each(StoreToReplayBuffer(local_buffer=buffer))
    )
    first, *others = updates or (
        TrainOneStep(workers, policies, 1, config["train_batch_size"], sync_weights=False),
        target_updates(workers, config, policies, by_steps_trained=False),
    )
    learning: LocalIterator[Any] = intensity.replayed(Replay(local_buffer=buffer))
    learning = (learning.for_each(before_learning) if before_learning else learning).for_each(first)
    if config["prioritized_replay"]:
        learning = learning.for_each(UpdatePriorities(local_buffer=buffer))
    for update in others:
        learning = learning.for_each(update)
    turns: list[int | str] = [1, "*" if intensity.ratio else 1]
    return Concurrently([storing, learning], output_indexes=[1], round_robin_weights=turns)


class DQNTrainer(Trainer):
    """Trains deep Q-learning (DQN), by default double, dueling, prioritised and 3-step.

    It takes Discrete actions. Its plan alternates between storing new steps in a local replay
    buffer and learning from a replayed batch, and refreshes the target network at intervals.
    """

    default_policy: ClassVar[type[Policy]] = DQNPolicy
    config_sections: ClassVar[Sections] = (ReplayConfig, UpdatesConfig)
    learns_from_replay = True
    default_config: ClassVar[Config] = {
        "rollout_fragment_length": 4,
        "train_batch_size": 64,
        "timesteps_per_iteration": 1000,
        "n_step": 3,
    }

    @staticmethod
    def execution_plan(workers: WorkerSet, config: Config) -> LocalIterator[dict[str, Any]]:
        """Returns the results of `dataflow`."""
        return StandardMetricsReporting(dataflow(workers, config), workers, config)


__all__ = ["DQNTrainer", "dataflow"]
