"""A learner that runs without pause against a replay actor, and publishes on intervals."""

import queue
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from rollflow.core.errors import ConfigError
from rollflow.core.settings import Config, Count, CountOrZero, Fraction, Section, Sections
from rollflow.dataflow import LocalIterator
from rollflow.execution import (
    AsyncConfig,
    Concurrently,
    DecayRates,
    Dequeue,
    ParallelRollouts,
    Publish,
    Replay,
    ReplayConfig,
    ReportUntilDone,
    SelectExperiences,
    StoreToReplayBuffer,
    TrainingIntensity,
    TrainOneStep,
    UpdatePriorities,
    start_replay_actors,
    steps_in_flight,
)
from rollflow.policies import DQNPolicy, Policy
from rollflow.training.checkpoints.files import manifest_in
from rollflow.training.checkpoints.storage import folder_at
from rollflow.training.checkpoints.trainer_state import save_trainer
from rollflow.training.trainer import Trainer
from rollflow.workers import WorkerSet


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


def dataflow(
    workers: WorkerSet,
    config: Config,
    policies: Collection[str] | None = None,
    stop_requests: queue.Queue[None] | None = None,
) -> LocalIterator[Any]:
    """Returns the plan without its reporting stage. It gives `(batch, info)` per publication."""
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
    publish = Publish(workers, config["publish_interval"], config["training_steps"], policies)
    return joined.filter(publish)


class ContinuousTrainer(Trainer):
    """Trains a policy that gives a `td_error` and has `update_target`, without pausing to sample.

    The default policy is DQN's, which takes Discrete actions. The plan fills a replay actor and
    learns from it concurrently. Each `train()` ends when the plan publishes the weights.
    """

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

    def setup(self, config: dict[str, Any]) -> None:
        """Starts the workers and the plan."""
        self._begin_run()
        super().setup(config)
        self._folder()

    def reset(self, new_config: dict[str, Any], storage: Any = None) -> bool:
        """Saves this run's checkpoint, and starts a new run on the same actors."""
        self._publish_checkpoint()
        self._begin_run()
        return super().reset(new_config, storage)

    def _begin_run(self) -> None:
        # These outlive the plan, which a new config builds again in the middle of a run.
        self.stop_requests: queue.Queue[None] = queue.Queue()
        self._is_stopping = self._has_unsaved = False
        self._addresses: dict[str, str] = {}
        self._checked_folder: str | None = None

    def _folder(self) -> str | None:
        """Returns the address of `checkpoint_dir`, which a later `chdir` does not change."""
        given = self.config["checkpoint_dir"]
        if given and given not in self._addresses:
            self._addresses[given] = folder_at(given).address
        return self._addresses.get(given)

    @staticmethod
    def execution_plan(
        trainer: "ContinuousTrainer", workers: WorkerSet, config: Config
    ) -> LocalIterator[dict[str, Any]]:
        """Returns a result for each publication of `dataflow`, with `done`."""
        published = dataflow(workers, config, None, trainer.stop_requests)
        return ReportUntilDone(published, workers, config, trainer.is_stopping)

    def request_stop(self) -> None:
        """Has `train()` publish and report `done`, even while it waits. Any thread may call it."""
        self._is_stopping = True
        self.stop_requests.put(None)

    def is_stopping(self) -> bool:
        """Returns whether `request_stop` has been called in this run."""
        return self._is_stopping

    def get_own_state(self) -> dict[str, Any]:
        """Adds which run this is, and where it publishes, to what `Trainer` saves."""
        return {**super().get_own_state(), "published": [self._folder(), self.run_id]}

    def set_own_state(self, state: Mapping[str, Any]) -> None:
        """Restores what `get_own_state` returned."""
        super().set_own_state(state)
        folder, run_id = state.get("published", (None, None))
        if folder and folder == self._folder():  # It is that run, even from an earlier copy.
            self.run_id = run_id

    def _check_may_publish(self, manifest: Mapping[str, Any]) -> None:
        is_ours = manifest.get("run") == self.run_id or manifest == self._last_restored
        if manifest and not is_ours:
            raise ConfigError(
                f"'checkpoint_dir' holds another run's checkpoint. Go on from it with "
                f"restore({self._folder()!r}), or choose another folder."
            )

    def train(self) -> dict[str, Any]:
        """Learns until the next publication, saves if that is due, and returns the result."""
        self._apply_assignments()
        if (folder := self._folder()) and folder != self._checked_folder:
            self._check_may_publish(manifest_in(folder_at(folder)))
        self._checked_folder, self._has_unsaved = folder, True
        result = super().train()
        if result["done"] or self.iteration % self.config["checkpoint_interval"] == 0:
            self._publish_checkpoint()
        return result

    def _publish_checkpoint(self) -> None:
        if self._has_unsaved and (folder := self._folder()):
            self._has_unsaved = False
            save_trainer(self, folder, self._check_may_publish)

    def cleanup(self) -> None:
        """Saves what has been learned since the last checkpoint, and ends the workers."""
        try:
            self._publish_checkpoint()
        finally:
            super().cleanup()

    @classmethod
    def validate_config(cls, config: dict[str, Any]) -> None:
        """Refuses the keys that would delay a result."""
        if config["checkpoint_dir"]:
            folder_at(config["checkpoint_dir"])  # Refuses a bad address before any actor starts.
        for key in ("timesteps_per_iteration", "min_time_s_per_reporting", "min_iter_time_s"):
            if config[key]:
                raise ConfigError(
                    f"{cls.__name__} reports whenever it publishes. Set 'publish_interval', "
                    f"not {key!r}."
                )


__all__ = ["ContinuousTrainer", "dataflow"]
