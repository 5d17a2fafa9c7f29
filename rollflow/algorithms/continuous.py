"""A learner that runs without pause against a replay actor, and publishes on intervals."""

import math
import queue
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from rollflow.algorithms.replaying import ReplayConfig, start_replay_actors
from rollflow.algorithms.sections import AsyncConfig, steps_in_flight
from rollflow.core.errors import ConfigError
from rollflow.core.settings import Config, Count, CountOrZero, Fraction, Section, Sections
from rollflow.dataflow import LocalIterator
from rollflow.execution import (
    CollectMetrics,
    Concurrently,
    DecayRates,
    Dequeue,
    ParallelRollouts,
    Replay,
    SelectExperiences,
    StandardMetricsReporting,
    StoreToReplayBuffer,
    TrainingIntensity,
    TrainOneStep,
    UpdatePriorities,
    get_global_vars,
    get_shared_metrics,
)
from rollflow.execution.train_ops import OnPolicies
from rollflow.policies import DQNPolicy, Policy
from rollflow.training.checkpoints.files import manifest_in
from rollflow.training.checkpoints.storage import folder_at
from rollflow.training.checkpoints.trainer_state import save_trainer
from rollflow.training.trainer import Trainer
from rollflow.workers import WorkerSet

TRAINING_STEP = "training_step"


class ContinuousConfig(Section):
    learning_starts_episodes: CountOrZero = 6
    """The episodes that must be stored before the first update."""
    training_steps: Count | None = None
    """The updates after which the result says `done`."""
    publish_interval: Count = 100
    """Updates between publications: each sends the weights, refreshes the targets and reports."""
    lr_decay: Fraction = 0.95
    """What each learning rate is multiplied by, after every `lr_decay_interval` updates."""
    lr_decay_interval: Count = 500
    """See `lr_decay`."""
    checkpoint_dir: str | None = None
    """If set, a checkpoint there is replaced on intervals and at the end."""
    checkpoint_interval: Count = 10
    """Publications between checkpoints."""


class Publish(OnPolicies):
    """For `filter`: counts updates, and is true for those that it publishes.

    None stands for a request to stop, which publishes at once.
    """

    def __init__(
        self, workers: WorkerSet, config: Config, policies: Collection[str] | None
    ) -> None:
        super().__init__(workers, policies)
        self._interval, self._last = config["publish_interval"], config["training_steps"]
        self._updates = 0

    def __call__(self, update: Any) -> bool:
        self._updates += update is not None
        get_shared_metrics().info[TRAINING_STEP] = self._updates
        is_regular = update is not None and self._updates % self._interval == 0
        for policy in self.chosen().values() if is_regular else ():
            policy.update_target()
        if is_due := is_regular or update is None or self._updates == self._last:
            self.workers.sync_weights(list(self.chosen()), get_global_vars())
        return is_due

    def get_state(self) -> dict[str, Any]:
        return {"updates": self._updates}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._updates = state["updates"]


def dataflow(
    workers: WorkerSet,
    config: Config,
    policies: Collection[str] | None = None,
    stop_requests: queue.Queue[None] | None = None,
) -> LocalIterator[Any]:
    """The plan without its reporting stage. Gives `(batch, info)` at each publication."""
    config = ContinuousTrainer.with_defaults(config)
    by_episode = {"learning_starts_episodes": config["learning_starts_episodes"]}
    actors = start_replay_actors(
        workers, config, policies, 1, prioritize_episodes=True, **by_episode
    )
    intensity = TrainingIntensity(config["training_intensity"], steps_in_flight(workers, config))
    in_flight = config["max_requests_in_flight_per_worker"]
    storing = (
        intensity.sampled(ParallelRollouts(workers, mode="async", num_async=in_flight))
        .for_each(SelectExperiences(policies, workers.local_worker()))
        .for_each(StoreToReplayBuffer(actors=actors))
    )
    learning: LocalIterator[Any] = intensity.replayed(Replay(actors=actors, num_async=1)).for_each(
        TrainOneStep(workers, policies, sync_weights=False)
    )
    if config["prioritized_replay"]:
        learning = learning.for_each(UpdatePriorities(actors=actors))
    decay = DecayRates(workers, config["lr_decay"], config["lr_decay_interval"], policies)
    branches = [storing, learning.for_each(decay), Dequeue(stop_requests or queue.Queue())]
    joined = Concurrently(branches, mode="async", output_indexes=[1, 2])
    return joined.filter(Publish(workers, config, policies))


class ContinuousTrainer(Trainer):
    """For any policy that gives a `td_error` and has `update_target`."""

    default_policy: ClassVar[type[Policy]] = DQNPolicy
    config_sections: ClassVar[Sections] = (AsyncConfig, ReplayConfig, ContinuousConfig)
    learns_from_replay = True
    default_config: ClassVar[Config] = {
        "num_workers": 1,
        "batch_mode": "complete_episodes",
        "rollout_fragment_length": 16,
        "train_batch_size": 32,
        "learning_starts": 0,
        "training_intensity": 16,
        "beta_annealing_batches": 10_000,
    }

    _is_stopping = _has_unsaved = _has_checked = False
    _given_folder: str | None = None
    _folder: str | None = None

    def reset(self, new_config: dict[str, Any], storage: Any = None) -> bool:
        self._publish_checkpoint()
        self._is_stopping = self._has_checked = False
        self._given_folder = self._folder = None
        return super().reset(new_config, storage)

    def _build_plan(self, workers: WorkerSet, config: Config) -> LocalIterator[dict[str, Any]]:
        # A new config builds the plan again, in the middle of a run.
        self.stop_requests: queue.Queue[None] = queue.Queue()
        if self._is_stopping:
            self.stop_requests.put(None)
        if config["checkpoint_dir"] != self._given_folder:
            self._given_folder, self._has_checked = config["checkpoint_dir"], False
            self._folder = self._given_folder and folder_at(self._given_folder).address
        return super()._build_plan(workers, config)

    @staticmethod
    def execution_plan(
        trainer: "ContinuousTrainer", workers: WorkerSet, config: Config
    ) -> LocalIterator[dict[str, Any]]:
        published = dataflow(workers, config, None, trainer.stop_requests)
        return StandardMetricsReporting(published, workers, config)

    def request_stop(self) -> None:
        """From any thread: `train()` publishes and says `done`, even while it awaits episodes."""
        self._is_stopping = True
        self.stop_requests.put(None)

    def _is_spent(self) -> bool:
        return self._updates_done() >= (self.config["training_steps"] or math.inf)

    def _updates_done(self) -> int:
        return self.plan.shared_metrics.get().info.get(TRAINING_STEP, 0)

    def step(self) -> dict[str, Any]:
        if self._is_spent():
            return CollectMetrics(self.workers)()
        return super().step()

    def get_own_state(self) -> dict[str, Any]:
        return {**super().get_own_state(), "published": [self._folder, self.run_id]}

    def set_own_state(self, state: Mapping[str, Any]) -> None:
        super().set_own_state(state)
        folder, run_id = state.get("published", (None, None))
        if folder and folder == self._folder:  # It is that run, even from an earlier copy.
            self.run_id = run_id

    def _check_may_publish(self, manifest: Mapping[str, Any]) -> None:
        is_ours = manifest.get("run") == self.run_id or manifest == self._last_restored
        if manifest and not is_ours:
            raise ConfigError(
                f"'checkpoint_dir' holds another run's checkpoint. Go on from it with "
                f"restore({self._folder!r}), or choose another folder."
            )

    def train(self) -> dict[str, Any]:
        self._apply_assignments()
        if self._folder and not self._has_checked:
            self._check_may_publish(manifest_in(folder_at(self._folder)))
        self._has_checked = self._has_unsaved = True
        result = super().train()
        result["done"] = result["done"] or self._is_stopping or self._is_spent()
        if result["done"] or self.iteration % self.config["checkpoint_interval"] == 0:
            self._publish_checkpoint()
        return result

    def _publish_checkpoint(self) -> None:
        if self._folder and self._has_unsaved:
            self._has_unsaved = False
            save_trainer(self, self._folder, self._check_may_publish)

    def cleanup(self) -> None:
        try:
            self._publish_checkpoint()
        finally:
            super().cleanup()

    @classmethod
    def validate_config(cls, config: dict[str, Any]) -> None:
        for key in ("timesteps_per_iteration", "min_time_s_per_reporting", "min_iter_time_s"):
            if config[key]:
                raise ConfigError(
                    f"{cls.__name__} reports whenever it publishes. Set 'publish_interval', "
                    f"not {key!r}."
                )


__all__ = ["ContinuousTrainer", "dataflow"]
