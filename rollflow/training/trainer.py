"""The trainer: runs a plan, one result at a time, alone or under Tune."""

from __future__ import annotations

import functools
import os
import secrets
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from rollflow.batches import SampleBatch
from rollflow.core.errors import ConfigError, describe
from rollflow.core.files import PRIVATE, folder_made, is_address
from rollflow.core.notices import warn_once
from rollflow.core.ray_compat import TrainableFields
from rollflow.core.settings import Config, Sections, changed_keys, merged
from rollflow.dataflow import LocalIterator, metrics_context
from rollflow.policies import Policy
from rollflow.training import changes, logged_data, replaying, tuning
from rollflow.training.checkpoints import trainer_state
from rollflow.training.checkpoints.descriptions import describe_config
from rollflow.training.checkpoints.storage import LocalFolder, folder_at
from rollflow.training.config import declared
from rollflow.training.definition import TrainerDefinition
from rollflow.training.evaluation_methods import EvaluationMethods, not_evaluated
from rollflow.training.exports import export_trainer
from rollflow.training.policy_methods import PolicyMethods
from rollflow.training.result_keys import awaited_groups
from rollflow.training.tune_results import for_tune
from rollflow.workers import WorkerSet

# Changing one of these takes new actors.
_ACTOR_KEYS = ("recreate_failed_workers", "num_gpus_per_worker")


class Trainer(
    TrainerDefinition, PolicyMethods, EvaluationMethods, TrainableFields, tuning.Trainable
):
    """Starts workers, builds a plan on them, and gives one result for each `train()`.

    It takes a `config` dictionary, and optionally the `env` apart from it. Only Tune passes
    `storage`. Subclasses give `default_policy` and a static `execution_plan`, or use
    `build_trainer`. Where Ray is installed, a trainer is a Tune `Trainable`.
    """

    worker_set_class: ClassVar[type[WorkerSet]] = WorkerSet
    env_keys: ClassVar[tuple[str, ...]] = ("env", "env_config")
    """The config keys that say how environments are made. A change starts new ones."""
    workers: WorkerSet
    plan: LocalIterator[dict[str, Any]]
    is_saved = True
    """An operator that holds it need not save it."""
    _last_restored: Mapping[str, Any] | None = None
    """The manifest of the checkpoint that it last restored."""
    first_task: Any = None
    """The task that its plan began with, to which a checkpoint without a task returns it."""

    def __init__(self, config: Config | None = None, env: Any = None, storage: Any = None) -> None:
        if not isinstance(config, Mapping | None):
            raise ConfigError(f"A config is a dictionary, not {describe(config)}.")
        given = declared(config or {}) | ({} if env is None else {"env": env})
        self._under_tune = tuning.is_trial(given, storage)
        self._trial_folder = tuning.local_folder(storage)
        self._starting_over = self._in_plan = False
        self._stopped, self._trust = True, False
        self._order = replaying.RunOrder()
        self.run_id = secrets.token_hex(8)
        """Tells this run's checkpoints from those of any other."""
        if self._under_tune:
            super().__init__(given, storage)
        else:
            self._init_outside_tune()
            self.setup(given)

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> Any:
        """Returns what Tune is to reserve for a trial with this config."""
        config = merged(cls._defaults(), config)
        # This is the only method that Tune calls on the driver before each trial.
        tuning.share_registrations(config)
        return tuning.trial_resources(config)

    def setup(self, config: dict[str, Any]) -> None:
        """Starts the workers and builds the plan. The constructor calls it."""
        if not self._stopped:
            raise RuntimeError("This trainer is set up already. Use reset_config or reset.")
        self._start(config, reusing=None)

    def _start(self, given: Config, reusing: WorkerSet | None, is_new: bool = True) -> None:
        """Builds the trainer from `given`, on new workers unless it is `reusing` some.

        Unless the run `is_new`, its state is about to be set.
        """
        self.config = self.resolve_config(given)
        self._given = merged(given, {})
        self.before_init()
        replaying.check_config(self.config)
        arguments = self._worker_arguments(self.config, given)
        arguments["policy_config"] |= self._folder_setting()
        self._evaluation = not_evaluated(arguments["policy_spec"])
        self._env_creator = arguments["env_creator"]
        classes = [spec.policy_class for spec in arguments["policy_spec"].values()]
        self._builtin_keys = self._standard_keys(classes)
        if self._under_tune:
            hooks = type(self).before_init, type(self).after_init, type(self).step
            self._digest = tuning.settings_digest(self.config, self.execution_plan, hooks, *classes)
        if reusing is None:
            size = self.config["num_workers"], self.config["num_cpus_per_worker"]
            self.workers = self.worker_set_class.start(*size, **arguments)
        else:
            reusing.rebuild(**arguments)
        try:
            logged_data.check_data(self.config, self.workers.local_worker().policy_map)
            self.workers.complete_spec = functools.partial(
                self._complete_spec, self.config, self._given
            )
            if is_new:
                self._load_first_weights()
            with trainer_state.run_objects(self):
                self.plan = self._build_plan(self.workers, self.config)
            self.workers.metrics = self.plan.shared_metrics.get()
            self._order.open(self.workers, self.config)
            self._start_evaluation_workers()
            self._stopped = False
            self._run_after_init()
            self.first_task = self.workers.task
        except BaseException:
            if reusing is None:
                self._stop_actors()
            raise

    @property
    def run_folder(self) -> Path | None:
        """The run's folder: the config's `run_folder`, or else under Tune the trial's."""
        return folder_made(self._folder_setting()["run_folder"])

    def _folder_setting(self) -> dict[str, str | None]:
        place = self.config.get("run_folder") or self._trial_folder or self.logdir
        return {"run_folder": place and (place if is_address(place) else os.path.abspath(place))}

    def _stop_actors(self) -> None:
        self._order.close()
        if self.evaluation_workers:
            self.evaluation_workers.stop()
            self.evaluation_workers = None
        self.workers.stop()

    def _run_after_init(self) -> None:
        self._assignments = changes.AssignmentTracker(self.config, self.workers.local_worker())
        self.after_init()
        for key in changed_keys(self._assignments.applied, self.config):
            if key in self._builtin_keys:
                raise ConfigError(
                    f"after_init changes {key!r}, which the workers have read by then. "
                    "Change it in before_init."
                )
        self._assignments.applied = merged(self.config, {})

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Changes the keys in `new_config`, and returns True. All that it has learned is kept."""
        if self._starting_over:
            self._restart(new_config, is_new=True)
            return True
        self._check_is_running()
        if self._in_plan:
            raise RuntimeError("A plan cannot change its own config. Do that in on_train_result.")
        new_config = merged(new_config, {})  # It may be `self.config`.
        self._apply_assignments()
        self._change_to(merged(self._given, new_config), new_config)
        self._override_league(new_config.get("multiagent") or {})
        return True

    def _apply_assignments(self) -> None:
        """Applies on every worker what was assigned to `config`, or to the local worker."""
        if self._in_plan:
            return
        self.workers.follow_assignments()
        try:
            assigned = self._assignments.take(self.config)
        finally:
            self.config = self._assignments.plan_config
        live = {
            key: value
            for key, value in assigned.items()
            if key in self.config and key not in self._builtin_keys
            if not changes.is_read_while_building(self.execution_plan, key)
        }
        if live:  # A user's own keys, which are read from these dictionaries.
            self.workers.foreach_policy(lambda policy, _: policy.config.update(live))
            self.config.update(live)
            self._assignments.applied.update(merged(live, {}))
            declared_keys = self._defaults().keys() | self._given.keys()
            self._given |= merged({key: live[key] for key in live.keys() & declared_keys}, {})
        if rest := {key: value for key, value in assigned.items() if key not in live}:
            before = self._assignments.applied
            self._change_to(merged({**self._given, **rest}, {}), rest)
            for key in rest.keys() - changed_keys(before, self.config):
                if rest[key] != "auto" and key != "multiagent":
                    raise ConfigError(f"{key!r} cannot be assigned, since this trainer sets it.")

    def _change_to(self, given: Config, asked: Config) -> None:
        """Rebuilds the trainer from `given` with its state, or raises and changes nothing."""
        old, config = self._given, self.resolve_config(given)
        changes.check_can_change(running := self.resolve_config(old), config, asked)
        if not (changed := changed_keys(running, config)):
            self._given = merged(given, {})
            return
        self.check_config(given)
        workers, described = self.workers, describe_config(self.config)
        keeps_envs = self._can_reuse_actors(config) and not set(changed) & {*self.env_keys, "seed"}
        edits = self._assignments.policy_edits(leaving_out=changed)
        workers.foreach_worker(lambda worker: worker.retain(keeps_envs, "callbacks" not in changed))
        try:
            with trainer_state.state_set_aside(self) as state:
                changes.check_plan_is_kept(state["plan"]["unsaved"])
                try:
                    self._restart(given)
                    members = changes.yielding_to(state["members"], running, config)
                    for notice in trainer_state.set_trainer_state(
                        self, state | {"members": members}, described
                    ):
                        warn_once(notice)
                except Exception as error:
                    self._restart(old)
                    trainer_state.set_trainer_state(self, state, described)
                    if type(error) is not ValueError:
                        raise
                    keys = " or ".join(map(repr, changed))
                    raise ConfigError(f"The new {keys} does not suit this run. {error}") from error
        finally:
            workers.foreach_worker(lambda worker: worker.release())
            self.workers.foreach_policy(
                lambda policy, name: policy.config.update(edits.get(name, {}))
            )

    def _can_reuse_actors(self, config: Config) -> bool:
        # Not `self.config`, which Tune has replaced by now.
        running = self.workers.local_worker().config
        return config["num_workers"] == len(self.workers.remote_workers()) and all(
            config[key] == running[key] for key in _ACTOR_KEYS
        )

    def _restart(self, given: Config, is_new: bool = False) -> None:
        same_actors = self._can_reuse_actors(self.resolve_config(given))
        self.plan.close()
        if not same_actors:
            self.workers.stop()
        self._start(given, self.workers if same_actors else None, is_new)

    def _adopt_settings(self, settings: Config) -> None:
        """Rebuilds the trainer with settings that a checkpoint's weights depend on."""
        self._restart(merged(self._given, settings))

    def reset(self, new_config: dict[str, Any], storage: Any = None) -> bool:
        """Starts a new run on the same actors, with `new_config` as its whole config."""
        self._check_is_running()
        self.run_id = secrets.token_hex(8)
        self._order.close()
        if self._under_tune:
            self._starting_over, self._trial_folder = True, tuning.local_folder(storage)
            try:
                super().reset(new_config, storage)
            finally:
                self._starting_over = False
        else:
            self.check_config(new_config)
            self._restart(declared(new_config), is_new=True)
        self._reset_counters()
        return True

    def train(self) -> dict[str, Any]:
        """Runs the plan until its next result, and returns that."""
        self._check_is_running()
        self._apply_assignments()
        interval = self.config["evaluation_interval"]
        is_due = bool(interval) and (self.iteration + 1) % interval == 0
        is_parallel = is_due and self.config["evaluation_parallel_to_training"]
        running = self._start_evaluation(None) if is_parallel else None
        with metrics_context(self.plan.shared_metrics.get()):
            result = self._train_under_tune() if self._under_tune else self._train_alone()
        self._record_result(result)
        if interval:
            result |= self._evaluation_keys(is_due, running)
        if self.config["input_evaluation"]:
            policies = self.workers.local_worker().policy_map
            result["off_policy_estimator"] = logged_data.estimates(self.config, policies)
        if hook := self.workers.local_worker().hooks.train_result:
            hook(trainer=self, result=result)
        if self._under_tune:
            trained = self.workers.local_worker().policies_to_train
            result = for_tune(result, awaited_groups(result, trained))
            self._record_result(result)
        self.log_result(result)
        return result

    def _train_under_tune(self) -> dict[str, Any]:
        vars(self)["log_result"] = lambda result: None  # It is called once the result is whole.
        try:
            result = super().train()
        finally:
            del vars(self)["log_result"]
        # Tune's files of a trial do not say which trainer it ran.
        return result | {"trainer": type(self).__name__, "settings_digest": self._digest}

    def _train_alone(self) -> dict[str, Any]:
        started = time.perf_counter()
        result = self.step()
        timing = self._count_iteration(time.perf_counter() - started)
        return {"done": False, "training_iteration": self.iteration, **result, **timing}

    def step(self) -> dict[str, Any]:
        """Returns the plan's next result, without the keys and callbacks that `train` adds."""
        self._check_is_running()
        self._apply_assignments()
        self._in_plan = True
        try:
            with self.workers.following_changes(), self._order.iteration(self.workers):
                result = next(self.plan)
        except StopIteration:
            raise RuntimeError(
                f"The plan has ended: {self.plan.stage} has no more items."
            ) from None
        finally:
            self._in_plan = False
        if not isinstance(result, dict) or isinstance(result, SampleBatch):
            raise TypeError(
                f"The plan's last stage, {self.plan.stage}, gave {describe(result)}, but a "
                "trainer wants a result dictionary. End the plan with StandardMetricsReporting."
            )
        return dict(result)

    def _check_is_running(self) -> None:
        if self._stopped:
            raise RuntimeError("This trainer has been stopped.")

    def export_model(self, export_formats: Any, export_dir: Any = None) -> dict[str, str]:
        """Writes `"onnx"`, `"checkpoint"` or both under `export_dir`. Returns each one's folder."""
        self._check_is_running()
        if (folder := export_dir or self.logdir) is None:
            raise ConfigError("Outside Tune a trainer has no logdir, so give an export_dir.")
        formats = [export_formats] if isinstance(export_formats, str) else export_formats
        return export_trainer(self, formats, folder)

    def save(self, checkpoint_dir: str | os.PathLike[str] | None = None) -> Any:
        """Writes a checkpoint to a folder, or to an address such as `s3://bucket/run`.

        Returns where it went, which by default is a new temporary folder. An existing checkpoint
        is replaced only once the new one is complete.
        """
        given = folder_at(checkpoint_dir) if checkpoint_dir else None
        if self._under_tune and isinstance(given, LocalFolder | None):
            saved = super().save(given.address if given else None)
            if given is None:
                _make_private(folder_at(saved.checkpoint))
            return saved
        address = given.address if given else tempfile.mkdtemp(prefix="rollflow-checkpoint-")
        self.save_checkpoint(address)
        return tuning.SavedCheckpoint(address)

    def restore(self, checkpoint_path: Any, trust: Any = False) -> None:
        """Loads a checkpoint: a folder, an address, what `save` gave, or a Tune result.

        The settings stay this trainer's. A checkpoint that is refused changes nothing.
        `trust` lists further classes and modules that the checkpoint may name, or is True for any.
        """
        self._trust = trust
        try:
            if self._under_tune and tuning.is_restored_by_tune(checkpoint_path):
                super().restore(checkpoint_path)
            else:
                self.load_checkpoint(folder_at(checkpoint_path).place)
        finally:
            self._trust = False

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """Writes a checkpoint into `checkpoint_dir`. Both `save` and Tune call it."""
        self._check_is_running()
        self._apply_assignments()
        trainer_state.save_trainer(self, checkpoint_dir)

    def load_checkpoint(self, checkpoint: Any) -> None:
        """Loads the checkpoint in a folder. Both `restore` and Tune call it."""
        self._check_is_running()
        self._apply_assignments()
        self._last_restored = trainer_state.restore_trainer(self, checkpoint, self._trust)
        self._mark_restored()

    def get_own_state(self) -> dict[str, Any]:
        """Returns the trainer's own part of a checkpoint. A subclass may add to it."""
        return self._get_counters() | {"evaluation": self._evaluation}

    def set_own_state(self, state: Mapping[str, Any]) -> None:
        """Restores what `get_own_state` gave."""
        self._set_counters(state)
        # An older checkpoint does not say which iteration its evaluation measured.
        self._evaluation = not_evaluated(()) | state["evaluation"]

    def stop(self) -> None:
        """Ends the workers. A second call does nothing."""
        if self._under_tune:
            super().stop()
        else:
            self.cleanup()

    def cleanup(self) -> None:
        """Closes the plan and ends the workers. `stop` calls it."""
        if not self._stopped:
            self._stopped = True
            try:
                self.plan.close()
            finally:
                self._stop_actors()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


def _make_private(folder: Any) -> None:
    """Restricts Tune's copy of a checkpoint, which anyone could read, to its owner."""
    if isinstance(folder, LocalFolder) and folder.path.is_dir():
        for file in folder.path.iterdir():
            file.chmod(0o700 if file.is_dir() else PRIVATE)


def build_trainer(
    name: str,
    *,
    default_policy: type[Policy] | None = None,
    execution_plan: Callable[..., Iterable[dict[str, Any]]],
    default_config: Config | None = None,
    config_sections: Sections | None = None,
    get_policy_class: Callable[[Config], type[Policy] | None] | None = None,
    validate_config: Callable[[dict[str, Any]], None] | None = None,
    before_init: Callable[[Trainer], None] | None = None,
    after_init: Callable[[Trainer], None] | None = None,
) -> type[Trainer]:
    """Returns a trainer class called `name`, which runs `execution_plan` on `default_policy`.

    `default_config` declares keys of your own, and changes other defaults. `config_sections`
    declares those that stock stages read. The other arguments replace the `Trainer` methods of the
    same names.
    """
    return Trainer.with_updates(
        name,
        default_policy=default_policy,
        execution_plan=execution_plan,
        default_config=default_config,
        config_sections=config_sections,
        get_policy_class=get_policy_class,
        validate_config=validate_config,
        before_init=before_init,
        after_init=after_init,
    )
