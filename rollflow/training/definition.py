"""What a trainer class is made of: a policy, a plan, defaults and hooks."""

import contextlib
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self

from rollflow.backends.backend import load_backend
from rollflow.core.errors import ConfigError, describe, suggest
from rollflow.core.imports import calling_module
from rollflow.core.ray_runtime import import_ray
from rollflow.core.seeding import global_generators_kept
from rollflow.core.settings import Config, Sections, merged
from rollflow.dataflow import LocalIterator, ParallelIterator
from rollflow.learning.minibatches import check_shares
from rollflow.learning.placement import Placement
from rollflow.policies import Policy
from rollflow.training.config import COMMON_SECTIONS, PARENTS, declared, resolve_config
from rollflow.training.logged_data import check_data
from rollflow.training.misplaced_settings import refuse_unread_attributes
from rollflow.training.policies import keys_of, listed_classes, policy_specs
from rollflow.training.setup import resolve_names, worker_arguments
from rollflow.workers import PolicySpec, RolloutWorker, WorkerSet
from rollflow.workers.global_worker import global_worker_kept
from rollflow.workers.policy_specs import count_steps_by


class TrainerDefinition:
    """The parts of `Trainer` that a subclass defines, and the checks of its config."""

    default_policy: ClassVar[type[Policy] | None] = None
    default_config: ClassVar[Config] = {}
    config_sections: ClassVar[Sections] = ()
    """The typed keys that the plan reads, besides the common ones and the policy's."""
    learns_from_fragments: ClassVar[bool] = False
    """Whether each update is on one worker's fragment, so that `train_batch_size` has no use."""
    learns_from_replay: ClassVar[bool] = False
    """Whether `train_batch_size` is the rows drawn from a buffer, whatever a round samples."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._check_hooks()

    @classmethod
    def _check_hooks(cls) -> None:
        if "get_default_policy_class" in vars(cls):  # RLlib's name, which would be ignored.
            raise ConfigError(
                f"{cls.__name__} defines get_default_policy_class. Set default_policy instead, "
                "or define the class method get_policy_class(config)."
            )
        for name in ("get_default_config", "get_policy_class", "validate_config"):
            if inspect.isfunction(vars(cls).get(name)):
                raise ConfigError(
                    f"{cls.__name__}.{name} runs before there is a trainer. Make it a @classmethod."
                )

    @staticmethod
    def execution_plan(*args: Any, **kwargs: Any) -> Iterable[dict[str, Any]]:
        """Takes `(workers, config)` or `(trainer, workers, config)`, and gives result dicts."""
        raise ConfigError("This trainer has no execution_plan. See build_trainer.")

    @classmethod
    def get_default_config(cls) -> Config:
        """Returns this class's `default_config`, merged over those of its bases."""
        each = (declared(vars(base).get("default_config", {})) for base in reversed(cls.__mro__))
        return functools.reduce(merged, each)

    @classmethod
    def get_policy_class(cls, config: Config) -> type[Policy] | None:
        """Returns the policy class for this config, or None for `default_policy`."""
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
        """Returns `given` with its defaults filled in, checked. Nothing is started."""
        policy = cls._policy_class(given)
        config = cls._config_for(policy, given, allow_unknown=False)
        refuse_unread_attributes(cls, [*config, *PARENTS])
        if config["num_workers"]:
            import_ray("'num_workers' above 0")
        changes_the_batch = config["train_batch_size"] != cls.with_defaults({})["train_batch_size"]
        if cls.learns_from_fragments and changes_the_batch:
            raise ConfigError(
                f"{cls.__name__} learns from each fragment, so 'train_batch_size' has no use. "
                "Set 'rollout_fragment_length' and 'num_envs_per_worker' instead."
            )
        joins_no_batches = cls.learns_from_fragments or cls.learns_from_replay
        if joins_no_batches and count_steps_by(config) != "env_steps":
            source = "each fragment" if cls.learns_from_fragments else "a fixed number of rows"
            raise ConfigError(
                f"{cls.__name__} learns from {source}, so 'count_steps_by' has no use."
            )
        size = config.get("sgd_minibatch_size")
        if isinstance(size, int) and size > config["train_batch_size"]:
            if "sgd_minibatch_size" in given:
                raise ConfigError(
                    f"'sgd_minibatch_size' ({size}) is larger than 'train_batch_size' "
                    f"({config['train_batch_size']}). Lower the first, or raise the second."
                )
            config["sgd_minibatch_size"] = config["train_batch_size"]
        cls.validate_config(config)
        size_key = "sgd_minibatch_size" if isinstance(size, int) and size else "train_batch_size"
        (placement := Placement.for_policy(config)).check_minibatch(config[size_key], size_key)
        if config["shard_batches"]:
            check_shares(config[size_key], config["train_batch_size"], placement.towers)
        return config

    @classmethod
    def check_config(cls, given: Config) -> None:
        """Raises if the keys, the environment or the model cannot be used. Starts no actor."""
        with _global_state_kept():
            # With a seed, it would also fix the generator of a framework that it loads.
            config = cls.resolve_config(given) | {"seed": None}
            worker = RolloutWorker(**cls._worker_arguments(config, {**given, "seed": None}))
            worker.stop()
            check_data(config, worker.policy_map)

    @classmethod
    def _standard_keys(cls, policies: Iterable[type[Policy]]) -> set[str]:
        """Returns the keys that Rollflow or a policy reads. The rest are a user's own."""
        sections = (*COMMON_SECTIONS, *cls.config_sections)
        keys = {*keys_of(policies), *(key for one in sections for key in one.fields_by_key())}
        ours = (base for base in cls.__mro__ if base.__module__.startswith("rollflow."))
        return keys.union(*(vars(base).get("default_config", ()) for base in ours))

    @classmethod
    def _worker_arguments(cls, config: dict[str, Any], given: Config) -> dict[str, Any]:
        specs = policy_specs(config, given, cls._defaults(), cls._policy_class(given))
        classes: list[Any] = [spec.policy_class for spec in specs.values()]
        replays = cls.learns_from_replay or all(one.learns_from_replay for one in classes)
        return worker_arguments(config, specs, cls.learns_from_fragments, replays)

    @classmethod
    def _complete_spec(
        cls, config: Config, given: Config, name: str, spec: PolicySpec
    ) -> PolicySpec:
        """Returns the spec of a policy that is added to a run, as if the config had listed it."""
        listing = {**config, "multiagent": {"policies": {name: spec}}}
        spec = policy_specs(listing, given, cls._defaults(), cls._policy_class(given))[name]
        return spec._replace(config=resolve_names(spec.config or {}))

    @classmethod
    def with_defaults(cls, given: Config) -> dict[str, Any]:
        """Returns `given` with this trainer's defaults filled in. Unknown keys are kept."""
        return cls._config_for(cls.default_policy or Policy, given, allow_unknown=True)

    @classmethod
    def _defaults(cls) -> dict[str, Any]:
        """Returns `get_default_config()`, with the `default_config` of any later subclass."""
        defaults = declared(cls.get_default_config())
        below = itertools.takewhile(lambda c: "get_default_config" not in vars(c), cls.__mro__)
        for subclass in reversed(list(below)):
            defaults = merged(defaults, declared(vars(subclass).get("default_config", {})))
        return defaults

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
        defaults = merged(declared(policy.get_default_config()), cls._defaults())
        sections = (*COMMON_SECTIONS, *policy.all_sections(), *cls.config_sections)
        listed = [] if allow_unknown else keys_of(listed_classes(merged(defaults, given)))
        return resolve_config(
            given, defaults, sections, allow_unknown=allow_unknown, also_known=listed
        )

    def _build_plan(self, workers: WorkerSet, config: Config) -> LocalIterator[dict[str, Any]]:
        build = self.execution_plan
        parameters = inspect.signature(build).parameters.values()
        positional = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        required = sum(p.default is p.empty for p in positional)
        if required > 3 or len(positional) == 1:
            raise ConfigError(
                "An execution_plan takes (workers, config) or (trainer, workers, config), "
                f"not {inspect.signature(build)}."
            )
        plan = build(*([self] if required == 3 else []), workers, config)
        if isinstance(plan, LocalIterator):
            return plan
        if isinstance(plan, ParallelIterator | Mapping | str) or not isinstance(plan, Iterable):
            raise ConfigError(
                "An execution_plan must return an iterator of results, such as "
                f"StandardMetricsReporting gives, not {describe(plan)}."
            )
        return LocalIterator(plan)

    @classmethod
    def with_updates(cls, name: str | None = None, **changes: Any) -> type[Self]:
        """Returns a subclass with other values for any of `build_trainer`'s arguments."""
        members: dict[str, Any] = {"__module__": calling_module()}
        for key, value in changes.items():
            if key not in _AS_MEMBER:
                raise ConfigError(f"A trainer has no part {key!r}. {suggest(key, _AS_MEMBER)}")
            if value is not None:
                members[key] = _AS_MEMBER[key](value)
        return type(name or cls.__name__, (cls,), members)


@contextlib.contextmanager
def _global_state_kept() -> Iterator[None]:
    """Restores the global worker, and the generators of Python, NumPy and each framework."""
    modules = {"torch": "torch", "tf2": "keras"}
    backends = [load_backend(name) for name, module in modules.items() if module in sys.modules]
    states = [backend.get_random_state() for backend in backends]
    with global_generators_kept(), global_worker_kept():
        try:
            yield
        finally:
            for backend, state in zip(backends, states, strict=True):
                backend.set_random_state(state)


_AS_MEMBER: dict[str, Callable[[Any], Any]] = {
    "default_policy": lambda policy: policy,
    "default_config": declared,
    "config_sections": tuple,
    "execution_plan": staticmethod,
    "get_policy_class": staticmethod,
    "validate_config": staticmethod,
    "before_init": lambda hook: lambda trainer: hook(trainer),
    "after_init": lambda hook: lambda trainer: hook(trainer),
}
