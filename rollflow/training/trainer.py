"""The trainer: runs a plan, one result at a time."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Self

from ray.tune import Trainable
from ray.tune.result import TRIAL_INFO

from rollflow.batches import DEFAULT_POLICY_ID, SampleBatch
from rollflow.core.errors import ConfigError, describe, suggest
from rollflow.core.imports import calling_module
from rollflow.core.settings import Config, Sections, merged
from rollflow.dataflow import LocalIterator, ParallelIterator, metrics_context
from rollflow.policies import Policy
from rollflow.training.config import COMMON_SECTIONS, resolve_config
from rollflow.training.setup import start_workers, worker_arguments
from rollflow.workers import RolloutWorker, WorkerSet


class Trainer(Trainable):
    """Subclasses give `default_policy` and a static `execution_plan`, or use `build_trainer`."""

    default_policy: ClassVar[type[Policy] | None] = None
    default_config: ClassVar[Config] = {}
    config_sections: ClassVar[Sections] = ()

    workers: WorkerSet
    plan: LocalIterator[dict[str, Any]]

    def __init__(self, config: Config | None = None, env: Any = None, storage: Any = None) -> None:
        if not isinstance(config, Mapping | None):
            raise ConfigError(f"A config is a dictionary, not {describe(config)}.")
        given = dict(config or {}) | ({} if env is None else {"env": env})
        self._under_tune = storage is not None or TRIAL_INFO in given
        if self._under_tune:
            super().__init__(given, storage)
        else:
            # `Trainable.__init__` would make a folder and look up this machine's address.
            self._iteration, self._time_total = 0, 0.0
            self._trial_info = self._logdir = None
            self.setup(given)

    @staticmethod
    def execution_plan(*args: Any, **kwargs: Any) -> Iterable[dict[str, Any]]:
        """Takes `(workers, config)` or `(trainer, workers, config)`, and gives result dicts."""
        raise ConfigError("This trainer has no execution_plan. See build_trainer.")

    @classmethod
    def get_default_config(cls) -> Config:
        """Keys of this trainer's own, and other defaults for the standard ones."""
        return cls.default_config

    @classmethod
    def get_policy_class(cls, config: Config) -> type[Policy] | None:
        """The policy for this config. None means `default_policy`."""
        return None

    @classmethod
    def validate_config(cls, config: dict[str, Any]) -> None:
        """Raises `ConfigError` if keys do not go together. It may also change them."""

    def before_init(self) -> None:
        """Called when `config` is ready, before any worker starts."""

    def after_init(self) -> None:
        """Called when `workers` and `plan` are ready."""

    @classmethod
    def resolve_config(cls, given: Config) -> dict[str, Any]:
        """`given` with defaults for what it leaves out, checked. Nothing is started."""
        policy = cls._policy_class(given)
        config = cls._config_for(policy, given, allow_unknown=False)
        size = config.get("sgd_minibatch_size")
        if isinstance(size, int) and size > config["train_batch_size"]:
            raise ConfigError(
                f"'sgd_minibatch_size' ({size}) is larger than 'train_batch_size' "
                f"({config['train_batch_size']}). Lower the first, or raise the second."
            )
        cls.validate_config(config)
        return config

    @classmethod
    def check_config(cls, given: Config) -> None:
        """Raises if the keys, the environment or the model will not do. Starts no actor."""
        RolloutWorker(
            **worker_arguments(cls.resolve_config(given), cls._policy_class(given))
        ).stop()

    @classmethod
    def with_defaults(cls, given: Config) -> dict[str, Any]:
        """`given` with this trainer's defaults filled in. It may hold other trainers' keys."""
        return cls._config_for(cls.default_policy or Policy, given, allow_unknown=True)

    @classmethod
    def _policy_class(cls, given: Config) -> type[Policy]:
        policy = cls.get_policy_class(cls.with_defaults(given)) or cls.default_policy
        if not (isinstance(policy, type) and issubclass(policy, Policy)):
            raise ConfigError(f"{cls.__name__} needs a Policy class, not {describe(policy)}.")
        return policy

    @classmethod
    def _config_for(
        cls, policy: type[Policy], given: Config, allow_unknown: bool
    ) -> dict[str, Any]:
        defaults = merged(policy.get_default_config(), cls.get_default_config())
        sections = (*COMMON_SECTIONS, *policy.config_sections, *cls.config_sections)
        return resolve_config(given, defaults, sections, allow_unknown=allow_unknown)

    def setup(self, config: dict[str, Any]) -> None:
        self.config = self.resolve_config(config)
        self._stopped = False
        self.before_init()
        self.workers = start_workers(self.config, self._policy_class(config))
        try:
            self.plan = self._build_plan()
            self.after_init()
        except BaseException:
            self.workers.stop()
            raise

    def _build_plan(self) -> LocalIterator[dict[str, Any]]:
        build = self.execution_plan
        parameters = inspect.signature(build).parameters.values()
        positional = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        required = sum(p.default is p.empty for p in positional)
        if required > 3 or len(positional) == 1:
            raise ConfigError(
                "An execution_plan takes (workers, config) or (trainer, workers, config), "
                f"not {inspect.signature(build)}."
            )
        plan = build(*([self] if required == 3 else []), self.workers, self.config)
        if isinstance(plan, LocalIterator):
            return plan
        if isinstance(plan, ParallelIterator | Mapping | str) or not isinstance(plan, Iterable):
            raise ConfigError(
                "An execution_plan must return an iterator of results, such as "
                f"StandardMetricsReporting gives, not {describe(plan)}."
            )
        return LocalIterator(plan)

    def train(self) -> dict[str, Any]:
        """Runs the plan until its next result, and returns that."""
        with metrics_context(self.plan.shared_metrics.get()):
            if self._under_tune:
                return super().train()
            started = time.perf_counter()
            result = self.step()
        seconds = time.perf_counter() - started
        self._iteration += 1
        self._time_total += seconds
        timing = {"time_this_iter_s": seconds, "time_total_s": self._time_total}
        return {"done": False, "training_iteration": self._iteration, **result, **timing}

    def step(self) -> dict[str, Any]:
        if self._stopped:
            raise RuntimeError("This trainer has been stopped.")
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

    def get_policy(self, policy_id: str = DEFAULT_POLICY_ID) -> Policy:
        return self.workers.local_worker().get_policy(policy_id)

    def compute_single_action(
        self, obs: Any, explore: bool = True, policy_id: str = DEFAULT_POLICY_ID
    ) -> Any:
        """An action for the environment, from one raw observation."""
        return self.get_policy(policy_id).compute_single_action(obs, explore=explore)[0]

    def get_weights(self, policies: list[str] | None = None) -> dict[str, Any]:
        """Each policy's weights, by policy id."""
        return self.workers.local_worker().get_weights(policies)

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Sets them on every worker."""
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

    @classmethod
    def with_updates(cls, name: str | None = None, **changes: Any) -> type[Self]:
        """A subclass with other values for any of `build_trainer`'s arguments."""
        members: dict[str, Any] = {"__module__": calling_module()}
        for key, value in changes.items():
            if key not in _AS_MEMBER:
                raise ConfigError(f"A trainer has no part {key!r}. {suggest(key, _AS_MEMBER)}")
            if value is not None:
                members[key] = _AS_MEMBER[key](value)
        if "default_config" in members:
            defaults = merged(cls.get_default_config(), members["default_config"])
            members |= {
                "default_config": defaults,
                "get_default_config": staticmethod(defaults.copy),
            }
        return type(name or cls.__name__, (cls,), members)


_AS_MEMBER: dict[str, Callable[[Any], Any]] = {
    "default_policy": lambda policy: policy,
    "default_config": dict,
    "execution_plan": staticmethod,
    "get_policy_class": staticmethod,
    "validate_config": staticmethod,
    "before_init": lambda hook: lambda trainer: hook(trainer),
    "after_init": lambda hook: lambda trainer: hook(trainer),
}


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
