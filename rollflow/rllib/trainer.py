"""RLlib 1.x's `Trainer` and `build_trainer`, over Rollflow's."""

import dataclasses
import functools
import inspect
import math
import os
import tempfile
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

from rollflow import training
from rollflow.batches import DEFAULT_POLICY_ID
from rollflow.core.errors import ConfigError, suggest
from rollflow.core.imports import calling_module
from rollflow.core.settings import Config, merged
from rollflow.dataflow import LocalIterator
from rollflow.envs.vector import NativeEnvs
from rollflow.execution import ConcatBatches, ParallelRollouts, TrainOneStep, make_buffer
from rollflow.execution.common import (
    AGENT_STEPS_TRAINED_COUNTER,
    LEARNER_INFO,
    STEPS_SAMPLED_COUNTER,
    STEPS_TRAINED_COUNTER,
    get_shared_metrics,
)
from rollflow.policies import Policy
from rollflow.rllib.callbacks import call_hook, users_callbacks
from rollflow.rllib.configs.defaults import COMMON_CONFIG
from rollflow.rllib.configs.keys import check_keys
from rollflow.rllib.configs.translation import KEPT, as_rllib, for_rollflow
from rollflow.rllib.env_creation import ENV_SETTINGS, Creator
from rollflow.rllib.members import refuse_uncalled_hooks, with_advice
from rollflow.rllib.operators import MultiAgentReplayBuffer, StandardMetricsReporting
from rollflow.rllib.workers import WorkerSet, episode_lists, policy_specs, with_numbers_only
from rollflow.sampling.episodes import EpisodeSummary
from rollflow.training.evaluation import EvaluationTask, Played
from rollflow.training.setup import worker_arguments

_RLLIBS_COUNTERS = {
    "num_env_steps_sampled": STEPS_SAMPLED_COUNTER,
    "num_env_steps_trained": STEPS_TRAINED_COUNTER,
    "num_agent_steps_trained": AGENT_STEPS_TRAINED_COUNTER,
}


class _Plain(training.Trainer):
    default_policy = Policy


@with_advice
class Trainer(training.Trainer):
    """The base of trainers that take RLlib's config.

    A subclass defines `get_default_policy_class`, and may define `get_default_config`,
    `validate_config`, `setup`, and either `execution_plan` or `training_iteration`.
    """

    ours: ClassVar[Any] = _Plain
    """Rollflow's trainer for the same algorithm, which checks the translated config."""
    worker_set_class = WorkerSet
    env_keys = (*training.Trainer.env_keys, *ENV_SETTINGS)
    _allow_unknown_configs = False
    workers: WorkerSet
    evaluation_workers: Any

    @classmethod
    def _check_hooks(cls) -> None:
        """Allows the hooks that RLlib has as plain methods, which Rollflow's own base refuses."""
        refuse_uncalled_hooks(cls, "Trainer")

    def __init__(
        self,
        config: Config | None = None,
        env: Any = None,
        logger_creator: Any = None,
        storage: Any = None,
        **_: Any,
    ) -> None:
        self._loggers: list[Any] = []
        super().__init__(config, env, storage)
        settings = self.config["logger_config"] or {}
        if logger_creator is not None:
            self._loggers.append(logger_creator(self.config))
        elif "type" in settings:
            self._loggers.append(settings["type"](self.config, self.logdir or tempfile.mkdtemp()))

    # What a subclass may define.

    @classmethod
    def get_default_config(cls) -> Config:
        """Returns all its keys, with their defaults."""
        return COMMON_CONFIG

    def get_default_policy_class(self, config: Config) -> Any:
        """Returns the class of any policy whose spec names none."""
        return getattr(self, "_policy_class", None)

    def validate_config(self, config: dict[str, Any]) -> None:  # type: ignore[override]
        """Raises if keys do not go together. It may also change them."""

    @classmethod
    def translate(cls, config: dict[str, Any]) -> None:
        """Completes the translation of a config with what is particular to the algorithm."""

    @classmethod
    def dataflow(cls, workers: Any, config: Config, **kwargs: Any) -> LocalIterator[Any]:
        """Returns the stock plan without its reporting stage. `config` has been translated."""
        batches = ConcatBatches(config["train_batch_size"], config["multiagent"]["count_steps_by"])
        sizes = config.get("num_sgd_iter", 1), config.get("sgd_minibatch_size", 0)
        return (
            ParallelRollouts(workers).combine(batches).for_each(TrainOneStep(workers, None, *sizes))
        )

    @classmethod
    def execution_plan(cls, workers: Any, config: Config, **kwargs: Any) -> LocalIterator[Any]:
        """Returns the stream of results."""
        ours = for_rollflow(merged(cls._defaults(), dict(config)), cls.translate)
        steps = cls.dataflow(workers, ours, **kwargs)
        return StandardMetricsReporting(steps, workers, ours, cls.reported_workers(workers))

    @classmethod
    def reported_workers(cls, workers: Any) -> Any:
        """Returns the workers whose episodes are reported, or None for all."""
        return None

    def training_iteration(self) -> Any:
        """Takes one step of the stock plan, and returns its `info`."""
        item = next(self._stock_steps)
        return item[1] if isinstance(item, tuple) else item or {}

    # The config.

    @classmethod
    def _blank(cls) -> Self:
        """Returns an object on which to call hooks that RLlib calls before there is a trainer."""
        return object.__new__(cls)

    @classmethod
    def _defaults(cls) -> dict[str, Any]:
        own = inspect.getattr_static(cls, "get_default_config")
        return merged(
            COMMON_CONFIG, (cls._blank() if inspect.isfunction(own) else cls).get_default_config()
        )

    @classmethod
    def merge_trainer_configs(
        cls, config1: Config, config2: Config, _allow_unknown_configs: Any = None
    ) -> dict[str, Any]:
        """Returns `config1` with `config2` laid over it."""
        return merged(config1, config2)

    @classmethod
    def resolve_config(cls, given: Config) -> dict[str, Any]:
        is_open = cls._allow_unknown_configs or KEPT in given
        check_keys(given := as_rllib(given), None if is_open else cls._defaults())
        cls._blank().validate_config(config := merged(cls._defaults(), given))
        config = for_rollflow(config, cls.translate)
        unchecked = (lambda config: None) if config["input_creator"] else None
        known = cls.ours.with_defaults({})
        others = {key: None for key in config if key not in known}
        checking = cls.ours.with_updates(
            cls.__name__, default_config=others, validate_config=unchecked
        )
        agents = config["multiagent"]
        return checking.resolve_config(config | {"multiagent": None}) | {"multiagent": agents}

    @classmethod
    def check_names(cls, given: Config) -> None:
        """Raises if a key, a value or the environment's name is refused. It makes nothing."""
        config = cls.resolve_config(given)
        if config["env"] is not None or config["input"] == "sampler":
            Creator(as_rllib(config))

    @classmethod
    def with_defaults(cls, given: Config) -> dict[str, Any]:
        return merged(cls._defaults(), given)

    @classmethod
    def _standard_keys(cls, policies: Any) -> set[str]:
        own = cls._defaults().keys() - COMMON_CONFIG.keys() - _stock(cls)._defaults().keys()
        return {*cls._defaults(), *cls.ours.with_defaults({}), KEPT} - own

    @classmethod
    def _worker_arguments(cls, config: dict[str, Any], given: Config) -> dict[str, Any]:
        theirs = as_rllib(config)
        specs = policy_specs(theirs, cls._blank().get_default_policy_class(theirs), cls.translate)
        env, config["env"] = config["env"], config["env"] and Creator(theirs)
        try:
            by = cls.ours.learns_from_fragments, cls.ours.learns_from_replay
            arguments = worker_arguments(
                config, specs, *by, functools.partial(_fit_a_vector, config)
            )
        finally:
            config["env"] = env
        arguments["policy_config"]["env"] = env
        return arguments | {"env_creator": Creator(theirs, env or arguments["env_creator"])}

    @classmethod
    def _complete_spec(cls, config: Config, given: Config, name: str, spec: Any) -> Any:
        theirs = as_rllib(config)
        theirs["multiagent"]["policies"] = {name: spec}
        return policy_specs(theirs, cls._blank().get_default_policy_class(theirs), cls.translate)[
            name
        ]

    def add_policy(
        self,
        policy_id: str,
        policy_cls: Any = None,
        *,
        evaluation_workers: bool = True,
        **options: Any,
    ) -> Any:
        """Adds a policy to the run, and by default to a `custom_eval_function`'s workers."""
        if evaluation_workers and isinstance(self.evaluation_workers, WorkerSet):
            own: dict[str, Any] = {**options, "policies_to_train": None}
            usual = self.get_default_policy_class(as_rllib(self.config))
            self.evaluation_workers.add_policy(policy_id, policy_cls or usual, **own)
        return super().add_policy(policy_id, policy_cls, **options)

    def remove_policy(
        self, policy_id: str = DEFAULT_POLICY_ID, *, evaluation_workers: bool = True, **options: Any
    ) -> None:
        """Removes a policy from the run, and from those workers too."""
        super().remove_policy(policy_id, **options)
        if evaluation_workers and isinstance(self.evaluation_workers, WorkerSet):
            self.evaluation_workers.remove_policy(
                policy_id, **options | {"policies_to_train": None}
            )

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> Any:
        config = merged(cls._defaults(), config)
        request = super().default_resource_request(
            config | ({"num_cpus_for_driver": "auto"} if config["num_cpus_for_driver"] == 1 else {})
        )
        return request and type(request)(request.bundles, config["placement_strategy"])

    # The plan.

    def _overrides(self, method: str) -> bool:
        return not str(getattr(self, method).__module__).startswith(__package__)

    @functools.cached_property
    def local_replay_buffer(self) -> Any:
        """The buffer that `replay_buffer_config` describes, or None."""
        settings = self.config.get("replay_buffer_config")
        if not settings or settings.get("no_local_replay_buffer"):
            return None
        return make_buffer(self.workers, self.config, kind=MultiAgentReplayBuffer)

    def _kwargs_for_execution_plan(self) -> dict[str, Any]:
        buffer = self.local_replay_buffer
        return {} if buffer is None else {"local_replay_buffer": buffer}

    @functools.cached_property
    def _stock_steps(self) -> Iterator[Any]:
        steps = self.dataflow(self.workers, self.config, **self._kwargs_for_execution_plan())
        self.plan.shared_metrics.join(steps.shared_metrics)
        return steps

    def _build_plan(self, workers: Any, config: Config) -> LocalIterator[dict[str, Any]]:
        for name in ("local_replay_buffer", "_stock_steps"):
            vars(self).pop(name, None)
        prefers_loop = config["_disable_execution_plan_api"] or not self._overrides(
            "execution_plan"
        )
        self._is_a_loop = self._overrides("training_iteration") and prefers_loop
        if self._is_a_loop:
            return StandardMetricsReporting(LocalIterator(_Iterations(self)), workers, config)
        # A plan reads the trainer's own dictionary, but for the keys that were translated.
        theirs = as_rllib(config)
        view = ChainMap({e[0] or e[1]: theirs[e[0] or e[1]] for e in config[KEPT]}, config)  # type: ignore[arg-type]
        parameters = inspect.signature(self.execution_plan).parameters
        keywords = self._kwargs_for_execution_plan()
        if not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
            keywords = {key: value for key, value in keywords.items() if key in parameters}
        given: list[Any] = [self] if next(iter(parameters)) in ("trainer", "self") else []
        plan = self.execution_plan(*[*given, workers, view], **keywords)
        return plan if isinstance(plan, LocalIterator) else LocalIterator(plan)

    @property
    def train_exec_impl(self) -> LocalIterator[dict[str, Any]]:
        """The plan."""
        return self.plan

    @property
    def _counters(self) -> Any:
        return self.plan.shared_metrics.get().counters

    @property
    def _timers(self) -> Any:
        return self.plan.shared_metrics.get().timers

    @property
    def callbacks(self) -> Any:
        """The driver's instance of the user's callbacks."""
        return users_callbacks(self.workers.local_worker().hooks)

    @property
    def env_creator(self) -> Callable[[Any], Any]:
        """Makes an environment from an `env_config`."""
        return Creator(as_rllib(self.config)).for_users

    def _run_after_init(self) -> None:
        theirs = self._evaluation_config()
        if theirs["env"] is not None:
            self._env_creator = Creator(theirs)
        super()._run_after_init()
        call_hook(self.workers.local_worker().hooks, "on_trainer_init", trainer=self)

    def step(self) -> dict[str, Any]:
        result = super().step()
        result |= episode_lists(self.workers.recent, self.config["keep_per_episode_custom_metrics"])
        info = result.get("info", {})
        result |= {theirs: info.get(ours, 0) for theirs, ours in _RLLIBS_COUNTERS.items()}
        if choose := self.config["env_task_fn"]:
            self.workers.foreach_env_with_context(functools.partial(_set_task, choose, result))
        return result

    def log_result(self, result: dict[str, Any]) -> None:
        for logger in self._loggers:
            logger.on_result(result)
        super().log_result(result)

    def cleanup(self) -> None:
        while self._loggers:
            self._loggers.pop().close()
        super().cleanup()

    # Evaluation.

    def _evaluation_config(self) -> dict[str, Any]:
        theirs = as_rllib(self.config)
        return as_rllib(
            for_rollflow(merged(theirs, theirs["evaluation_config"]) | {"input": "sampler"})
        )

    def _start_evaluation_workers(self) -> None:
        if not self.config["custom_eval_function"]:
            return super()._start_evaluation_workers()
        if self.evaluation_workers:
            self.evaluation_workers.stop()
        config = self._evaluation_config() | {"in_evaluation": True, "output": None}
        config |= {"batch_mode": "complete_episodes", "rollout_fragment_length": 1, "num_gpus": 0}
        self.evaluation_workers = WorkerSet(
            env_creator=config["env"],
            policy_class=self.get_default_policy_class(config),
            trainer_config=config,
            num_workers=self.config["evaluation_num_workers"],
        )
        return None

    def _evaluation_task(self, episodes: int | None, statistics: Any) -> EvaluationTask:
        task = super()._evaluation_task(episodes, statistics)
        changes = {"in_evaluation": True, "input_creator": None, "fake_sampler": False}
        return dataclasses.replace(task, config={**task.config, **changes})

    def _summarize(self, shares: Sequence[Played]) -> dict[str, Any]:
        plain = [share._replace(episodes=with_numbers_only(share.episodes)) for share in shares]
        lists = episode_lists([episode for share in shares for episode in share.episodes])
        return super()._summarize(plain) | lists

    def evaluate(self, episodes: int | None = None) -> dict[str, Any]:
        if not (function := self.config["custom_eval_function"]):
            return super().evaluate(episodes)
        self.evaluation_workers.sync_weights(from_worker=self.workers.local_worker())
        return {"evaluation": function(self, self.evaluation_workers)}

    def _evaluation_keys(self, is_due: bool, running: Any) -> dict[str, Any]:
        keys = super()._evaluation_keys(is_due, running)
        if self.config["always_attach_evaluation_results"]:
            keys["evaluation"] = keys["latest_evaluation"]
        return keys

    # Acting and saving.

    def compute_single_action(  # type: ignore[override]
        self,
        observation: Any = None,
        state: Any = None,
        *,
        input_dict: Mapping[str, Any] | None = None,
        policy_id: str = DEFAULT_POLICY_ID,
        full_fetch: bool = False,
        unsquash_action: bool | None = None,
        clip_action: bool | None = None,
        **more: Any,
    ) -> Any:
        """Returns the action for one of the environment's observations.

        With a `state` or `full_fetch`, it returns `(action, state, extras)`.
        """
        policy: Any = self.get_policy(policy_id)
        given = dict(input_dict or {"obs": observation})
        if policy.preprocessor:
            given["obs"] = policy.preprocessor.transform(given["obs"])
        action, after, extras = policy.compute_single_action(None, state, input_dict=given, **more)
        if unsquash_action is not False:
            layout = policy.action_layout
            rows = layout.clipped(policy.action_scaling.rescaled(layout.stack([action])))
            action = layout.row(rows, 0)
        has_state = state is not None and len(state)
        return (action, after, extras) if has_state or full_fetch else action

    compute_action = compute_single_action

    def compute_actions(
        self, observations: Mapping[Any, Any], state: Any = None, **more: Any
    ) -> Any:
        """Does `compute_single_action` for a dictionary of observations, and of states."""
        each = {
            key: self.compute_single_action(obs, state and state[key], **more)
            for key, obs in observations.items()
        }
        if state or more.get("full_fetch"):
            return tuple({key: found[n] for key, found in each.items()} for n in range(3))
        return each

    def save(self, checkpoint_dir: Any = None) -> Any:
        """Writes a checkpoint into a numbered folder in `checkpoint_dir`, and returns its path."""
        if checkpoint_dir and not self._under_tune:
            checkpoint_dir = os.path.join(checkpoint_dir, f"checkpoint_{self.iteration:06}")
        return super().save(checkpoint_dir)

    def get_own_state(self) -> dict[str, Any]:
        buffer = vars(self).get("local_replay_buffer") if self._is_a_loop else None
        state = super().get_own_state() | {"episodes": [tuple(one) for one in self.workers.recent]}
        return state | ({} if buffer is None else {"buffer": buffer.get_state()})

    def set_own_state(self, state: Mapping[str, Any]) -> None:
        super().set_own_state(state)
        self.workers.recent = [EpisodeSummary(*one) for one in state["episodes"]]
        if "buffer" in state:
            self.local_replay_buffer.set_state(state["buffer"])

    @classmethod
    def with_updates(cls, name: str | None = None, **changes: Any) -> type[Self]:
        """Returns a subclass with other values for any of `build_trainer`'s arguments."""
        parts = {key: value for key, value in changes.items() if value is not None}
        for key in parts.keys() - {*_MEMBERS, "mixins"}:
            raise ConfigError(f"A trainer has no part {key!r}. {suggest(key, _MEMBERS)}")
        members = dict(_MEMBERS[key](parts[key]) for key in parts.keys() - {"mixins"})
        if parts.keys() & {"default_policy", "get_policy_class"}:
            choose, usual = (
                parts.get("get_policy_class", lambda _: None),
                parts.get("default_policy"),
            )
            members["get_default_policy_class"] = lambda self, config: (
                choose(config) or usual or cls.get_default_policy_class(self, config)
            )
        members["__module__"] = calling_module()
        return type(
            name or cls.__name__,
            (*parts.get("mixins", ()), cls),
            members | {"__init__": cls.__init__},
        )


def _stock(cls: type) -> Any:
    return next(base for base in cls.__mro__ if base.__module__.startswith(__package__))


def _fit_a_vector(config: dict[str, Any], envs: Any) -> None:
    """Shares a fragment's steps among a vector's environments, whose number is its own."""
    if isinstance(envs, NativeEnvs):
        steps = config["rollout_fragment_length"] * config["num_envs_per_worker"]
        config["num_envs_per_worker"] = envs.num_envs
        config["rollout_fragment_length"] = math.ceil(steps / envs.num_envs)


def _set_task(choose: Callable[..., Any], result: Config, env: Any, context: Any) -> None:
    if (task := choose(result, env, context)) != env.get_task():
        env.set_task(task)


class _Iterations:
    """The results of a trainer's `training_iteration`, as a stream."""

    resumable = True

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> None:
        get_shared_metrics().info[LEARNER_INFO] = self._trainer.training_iteration()


_MEMBERS: dict[str, Callable[[Any], tuple[str, Any]]] = {
    "default_config": lambda config: ("get_default_config", classmethod(lambda cls: config)),
    "default_policy": lambda policy: ("_policy_class", policy),
    "get_policy_class": lambda function: ("get_policy_class", staticmethod(function)),
    "validate_config": lambda check: ("validate_config", lambda self, config: check(config)),
    "execution_plan": lambda plan: ("execution_plan", staticmethod(plan)),
    "before_init": lambda hook: ("before_init", lambda self: hook(self)),
    "after_init": lambda hook: ("after_init", lambda self: hook(self)),
    "allow_unknown_configs": lambda allow: ("_allow_unknown_configs", allow),
    "override_all_subkeys_if_type_changes": lambda keys: (
        "_override_all_subkeys_if_type_changes",
        keys,
    ),
}


def build_trainer(name: str, **parts: Any) -> type[Trainer]:
    """Returns a trainer class called `name` that is made of plain functions."""
    return Trainer.with_updates(name, **parts)
