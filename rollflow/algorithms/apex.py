"""Ape-X (Horgan et al. 2018): workers fill sharded prioritised replay while a thread learns."""

from collections.abc import Callable, Collection
from typing import Any, ClassVar

from rollflow.core.settings import Config, CountOrZero, Section, Size, SmallCount
from rollflow.dataflow import LocalIterator
from rollflow.execution import (
    AsyncConfig,
    Concurrently,
    Enqueue,
    LearnerThread,
    ParallelRollouts,
    Replay,
    ReplayConfig,
    SelectExperiences,
    StandardMetricsReporting,
    StoreToReplayBuffer,
    TrainingIntensity,
    UpdatePriorities,
    UpdatesConfig,
    UpdateWorkerWeights,
    start_replay_actors,
    steps_in_flight,
    target_updates,
)
from rollflow.policies import DQNPolicy
from rollflow.training.trainer import Trainer
from rollflow.workers import WorkerSet


class ApexConfig(Section):
    num_replay_buffer_shards: SmallCount = 2
    """The replay actors that share `buffer_size`."""
    max_weight_sync_delay: CountOrZero = 400
    """The steps that a worker samples between updates of its weights."""
    learner_queue_size: Size = 4
    """Batches that may wait for the learner."""


def dataflow(
    workers: WorkerSet,
    config: Config,
    policies: Collection[str] | None = None,
    *,
    before_learning: Callable[[Any], Any] | None = None,
) -> LocalIterator[Any]:
    """Returns Ape-X's plan without its reporting stage.

    It starts its actors and thread, and gives `(batch, info)`. `before_learning` may change each
    replayed batch.
    """
    config = ApexTrainer.with_defaults(config)
    actors = start_replay_actors(workers, config, policies, config["num_replay_buffer_shards"])
    local, in_flight = workers.local_worker(), config["max_requests_in_flight_per_worker"]
    learner = LearnerThread(
        local,
        sgd_minibatch_size=config["train_batch_size"],
        learner_queue_size=config["learner_queue_size"],
        policies=policies,
    )
    intensity = TrainingIntensity(config["training_intensity"], steps_in_flight(workers, config))
    storing = (
        intensity.sampled(ParallelRollouts(workers, mode="async", num_async=in_flight))
        .zip_with_source_actor()
        .for_each(UpdateWorkerWeights(learner, workers, config["max_weight_sync_delay"]))
        .for_each(lambda actor_and_batch: actor_and_batch[1])
        .for_each(SelectExperiences(policies, local))
        .for_each(StoreToReplayBuffer(actors=actors))
    )
    replaying = intensity.replayed(Replay(actors=actors))
    replaying = replaying.for_each(before_learning) if before_learning else replaying
    replaying = replaying.for_each(Enqueue(learner.inqueue))
    learned = learner.results(with_batches=True)
    if config["prioritized_replay"]:
        learned = learned.for_each(UpdatePriorities(actors=actors))
    learned = learned.for_each(target_updates(workers, config, policies, by_steps_trained=True))
    learner.start()
    return Concurrently([storing, replaying, learned], mode="async", output_indexes=[2])


class ApexTrainer(Trainer):
    """Trains Ape-X, which is DQN with many workers and a distributed replay buffer.

    It takes Discrete actions. In its plan, workers fill replay actors without waiting, while a
    thread learns from prioritised batches that those actors draw.
    """

    default_policy = DQNPolicy
    config_sections = (AsyncConfig, ReplayConfig, UpdatesConfig, ApexConfig)
    learns_from_replay = True
    default_config: ClassVar[Config] = {
        "num_workers": 2,
        "num_envs_per_worker": 4,
        "rollout_fragment_length": 50,
        "train_batch_size": 128,
        "updates_per_replay": 4,
        "training_intensity": 16,
        "target_network_update_freq": 12_000,
        "timesteps_per_iteration": 4096,
        "n_step": 3,
        "per_worker_exploration": True,
        "worker_side_prioritization": True,
    }

    @staticmethod
    def execution_plan(workers: WorkerSet, config: Config) -> LocalIterator[dict[str, Any]]:
        """Returns the results of `dataflow`, with the episodes of the least exploring workers."""
        remote = workers.remote_workers() if config["per_worker_exploration"] else []
        least_exploring = remote[2 * len(remote) // 3 :] or None
        return StandardMetricsReporting(dataflow(workers, config), workers, config, least_exploring)


__all__ = ["ApexTrainer", "dataflow"]
