"""The trainer: runs a plan, one result at a time, alone or under Tune."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any, Self

from ray import tune
from ray.tune.result import TRIAL_INFO

from rollflow.batches import DEFAULT_POLICY_ID, SampleBatch
from rollflow.core.errors import ConfigError, describe
from rollflow.core.seeding import derive_seed
from rollflow.core.settings import Config, merged
from rollflow.dataflow import LocalIterator, metrics_context
from rollflow.execution.metric_ops import summarize_episodes
from rollflow.policies import Policy
from rollflow.training import tuning
from rollflow.training.checkpoints import trainer_state
from rollflow.training.checkpoints.descriptions import describe_value
from rollflow.training.checkpoints.files import local_folder
from rollflow.training.config import declared
from rollflow.training.definition import TrainerDefinition
from rollflow.training.evaluation import evaluate_policies
from rollflow.workers import WorkerSet

_FIXED_FOR_AN_ACTOR = ("recreate_failed_workers", "num_gpus_per_worker")


class SavedCheckpoint(str):
    """A checkpoint's folder. Like what Tune's `save` returns, it has `.checkpoint.path`."""

    @property
    def checkpoint(self) -> tune.Checkpoint:
        return tune.Checkpoint(str(self))


class Trainer(TrainerDefinition, tune.Trainable):
    """Subclasses give `default_policy` and a static `execution_plan`, or use `build_trainer`."""

    workers: WorkerSet
    plan: LocalIterator[dict[str, Any]]

    def __init__(self, config: Config | None = None, env: Any = None, storage: Any = None) -> None:
        if not isinstance(config, Mapping | None):
            raise ConfigError(f"A config is a dictionary, not {describe(config)}.")
        given = declared(config or {}) | ({} if env is None else {"env": env})
        self._under_tune = storage is not None or TRIAL_INFO in given
        self._starting_over = False
        if self._under_tune:
            super().__init__(given, storage)
        else:
            # `Trainable.__init__` would make a folder and look up this machine's address.
            self._iteration, self._time_total = 0, 0.0
            self._trial_info = self._logdir = None
            self.setup(given)

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory | None:
        config = merged(cls._defaults(), config)
        # Tune calls this on the driver before each trial, which nothing else of ours is.
        tuning.share_registrations(config)
        return tuning.trial_resources(config)

    def setup(self, config: dict[str, Any]) -> None:
        self._start(config, reusing=None)

    def _start(self, given: Config, reusing: WorkerSet | None) -> None:
        self.config = self.resolve_config(given)
        self._given = merged(given, {})
        self.before_init()
        arguments = self._worker_arguments(self.config, given)
        policy_ids = arguments["policy_spec"]
        self._evaluation = summarize_episodes([], policy_ids) | {"episodes_this_iter": 0}
        self._env_creator = arguments["env_creator"]
        if reusing is None:
            size = self.config["num_workers"], self.config["num_cpus_per_worker"]
            self.workers = WorkerSet.start(*size, **arguments)
        else:
            reusing.rebuild(**arguments)
        try:
            self.plan = self._build_plan(self.workers, self.config)
            self.workers.metrics = self.plan.shared_metrics.get()
            self._stopped = False
            self.after_init()
        except BaseException:
            self.workers.stop()
            raise

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Changes these keys, and keeps the other settings, the actors and what it has learned."""
        if self._starting_over:
            self._restart(new_config)
            return True
        given = merged(self._given, new_config)
        self.check_config(given)
        if new_config.get("normalize_actions") not in (None, self.config["normalize_actions"]):
            raise ConfigError(
                "'normalize_actions' says what the weights' outputs mean, so it cannot change "
                "during a run."
            )
        old, described = self._given, describe_value(self.config)
        state = trainer_state.copy_trainer_state(self)
        try:
            self._restart(given)
            trainer_state.set_trainer_state(self, state, described)
        except Exception:
            self._restart(old)
            trainer_state.set_trainer_state(self, state, described)
            raise
        return True

    def _restart(self, given: Config) -> None:
        # Not `self.config`, which Tune has replaced by now.
        config, running = self.resolve_config(given), self.workers.local_worker().config
        same_actors = config["num_workers"] == len(self.workers.remote_workers()) and all(
            config[key] == running[key] for key in _FIXED_FOR_AN_ACTOR
        )
        self.plan.close()
        if not same_actors:
            self.workers.stop()
        self._start(given, self.workers if same_actors else None)

    def _adopt_settings(self, settings: Config) -> None:
        """Starts again with settings that a checkpoint's weights depend on."""
        self._restart(merged(self._given, settings))

    def reset(self, *args: Any, **kwargs: Any) -> bool:
        """Tune hands this actor to another trial, which must not inherit the last one's weights."""
        self._starting_over = True
        try:
            return super().reset(*args, **kwargs)
        finally:
            self._starting_over = False

    def train(self) -> dict[str, Any]:
        """Runs the plan until its next result, and returns that."""
        with metrics_context(self.plan.shared_metrics.get()):
            result = super().train() if self._under_tune else self._train_alone()
        if interval := self.config["evaluation_interval"]:
            if self.iteration % interval == 0:
                self._evaluation = self.evaluate()["evaluation"]
            # In every result, since Tune refuses one that lacks its metric.
            result["evaluation"] = merged(self._evaluation, {})
        if hook := self.workers.local_worker().hooks.train_result:
            hook(trainer=self, result=result)
        return result

    def _train_alone(self) -> dict[str, Any]:
        started = time.perf_counter()
        result = self.step()
        seconds = time.perf_counter() - started
        self._iteration += 1
        self._time_total += seconds
        timing = {"time_this_iter_s": seconds, "time_total_s": self._time_total}
        return {"done": False, "training_iteration": self._iteration, **result, **timing}

    def step(self) -> dict[str, Any]:
        self._check_is_running()
        try:
            result = next(self.plan)
        except StopIteration:
            raise RuntimeError(
                f"The plan has ended: {self.plan.stage} has no more items."
            ) from None
        if not isinstance(result, dict) or isinstance(result, SampleBatch):
            raise TypeError(
                f"The plan's last stage, {self.plan.stage}, gave {describe(result)}, but a "
                "trainer wants a result dictionary. End the plan with StandardMetricsReporting."
            )
        return dict(result)

    def _check_is_running(self) -> None:
        if self._stopped:
            raise RuntimeError("This trainer has been stopped.")

    def evaluate(self, episodes: int | None = None) -> dict[str, Any]:
        """`{"evaluation": episode keys}`, over `evaluation_duration` episodes. Changes nothing."""
        episodes = self.config["evaluation_duration"] if episodes is None else episodes
        seed = derive_seed(self.config["seed"], "evaluation", self.iteration)
        policies = self.workers.local_worker().policy_map
        measured = evaluate_policies(policies, self._env_creator, self.config, episodes, seed)
        return {"evaluation": measured}

    def save(self, checkpoint_dir: str | os.PathLike[str] | None = None) -> Any:
        """Writes a checkpoint, replacing one that is there only once the new one is whole."""
        if self._under_tune:
            return super().save(os.fspath(checkpoint_dir) if checkpoint_dir else None)
        folder = os.path.abspath(checkpoint_dir or tempfile.mkdtemp(prefix="rollflow-checkpoint-"))
        self.save_checkpoint(folder)
        return SavedCheckpoint(folder)

    def restore(self, checkpoint_path: Any) -> None:
        """Goes on from a folder, what `save` returned, or a Tune result or checkpoint.

        The settings stay this trainer's. A checkpoint that is refused changes nothing.
        """
        if self._under_tune and not isinstance(checkpoint_path, str | PurePath):
            super().restore(checkpoint_path)
        else:
            with local_folder(checkpoint_path) as folder:
                self.load_checkpoint(folder)

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        self._check_is_running()
        trainer_state.save_trainer(self, Path(checkpoint_dir))

    def load_checkpoint(self, checkpoint: Any) -> None:
        self._check_is_running()
        trainer_state.restore_trainer(self, checkpoint)

    def get_own_state(self) -> dict[str, Any]:
        """What the trainer itself adds to a checkpoint. A subclass may add to it."""
        return {
            "iteration": self._iteration,
            "seconds": self._time_total,
            "evaluation": self._evaluation,
        }

    def set_own_state(self, state: Mapping[str, Any]) -> None:
        self._iteration, self._time_total = state["iteration"], state["seconds"]
        self._evaluation = state["evaluation"]

    def get_policy(self, policy_id: str = DEFAULT_POLICY_ID) -> Policy:
        return self.workers.local_worker().get_policy(policy_id)

    def compute_single_action(
        self,
        obs: Any,
        explore: bool | None = None,
        policy_id: str = DEFAULT_POLICY_ID,
        *,
        state: Any = None,
        prev_reward: float | None = None,
    ) -> Any:
        """An action for the environment, from one raw observation.

        `explore` defaults to the config's.
        A policy with memory needs its `state`, and then this gives `(action, state, extras)`.
        """
        policy = self.get_policy(policy_id)
        if state is not None:
            rewarded = {} if prev_reward is None else {"prev_reward": prev_reward}
            return policy.compute_single_action(obs, state, explore, **rewarded)
        return policy.compute_single_action(obs, explore=explore)[0]

    def get_weights(self, policies: list[str] | None = None) -> dict[str, Any]:
        """Each policy's weights, by policy id."""
        return self.workers.local_worker().get_weights(policies)

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Sets them on every worker."""
        self.workers.local_worker().settle()
        self.workers.local_worker().set_weights(weights)
        self.workers.sync_weights(list(weights))

    def stop(self) -> None:
        """Ends the workers. A second call does nothing."""
        if self._under_tune:
            super().stop()
        else:
            self.cleanup()

    def cleanup(self) -> None:
        if not self._stopped:
            self._stopped = True
            try:
                self.plan.close()
            finally:
                self.workers.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


def build_trainer(
    name: str,
    *,
    default_policy: type[Policy] | None = None,
    execution_plan: Callable[..., Iterable[dict[str, Any]]],
    default_config: Config | None = None,
    get_policy_class: Callable[[Config], type[Policy] | None] | None = None,
    validate_config: Callable[[dict[str, Any]], None] | None = None,
    before_init: Callable[[Trainer], None] | None = None,
    after_init: Callable[[Trainer], None] | None = None,
) -> type[Trainer]:
    """A trainer class. `default_config` declares keys of your own, and changes other defaults."""
    return Trainer.with_updates(
        name,
        default_policy=default_policy,
        execution_plan=execution_plan,
        default_config=default_config,
        get_policy_class=get_policy_class,
        validate_config=validate_config,
        before_init=before_init,
        after_init=after_init,
    )
