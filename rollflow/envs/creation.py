"""Turning the `env` setting into a function that makes environments on any worker."""

import copy
import functools
import inspect
import secrets
import sys
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from rollflow.core.errors import ConfigError, describe, suggest
from rollflow.core.imports import import_extra, import_object
from rollflow.core.registry import Registry
from rollflow.envs.atari import is_ale_id, make_atari

# No prefix, so that names given to Tune's own `register_env` are found too.
ENVS = Registry("environment", shared_prefix="")
_NAMES_OF_A_CONFIG = ("config", "env_config", "cfg", "env_context", "")


class EnvContext(dict[str, Any]):
    """`env_config`, with attributes that say which copy of the environment is being made.

    A creator that returns a vector environment is called once per worker, and should make
    `num_envs` environments. `seed` is for those that can be seeded only when they are made, and
    `device` is that of the worker's policy, for those that are made of PyTorch's tensors.
    """

    def __init__(
        self,
        env_config: Mapping[str, Any] | None = None,
        worker_index: int = 0,
        vector_index: int = 0,
        num_envs: int = 1,
        seed: int | None = None,
        device: str = "cpu",
    ) -> None:
        super().__init__(env_config or {})
        self.worker_index = worker_index
        self.vector_index = vector_index
        self.num_envs = num_envs
        self.seed = seed
        self.device = device

    def at(self, vector_index: int) -> "EnvContext":
        """Returns a copy for the worker's environment number `vector_index`."""
        context = copy.copy(self)
        context.vector_index = vector_index
        return context


EnvCreator = Callable[[EnvContext], Any]


def register_env(name: str, creator: EnvCreator) -> None:
    """Registers `creator`, a class or a function of `env_config`, so that `env` may be `name`."""
    ENVS.register(name, creator)


def is_atari(env: Any) -> bool:
    """Returns whether `env` is an id of ale-py's that no registered name overrides."""
    if not isinstance(env, str):
        return False
    name = env.rpartition(":")[2]
    return not ENVS.find(name) and is_ale_id(name)


def env_creator_for(env: Any) -> EnvCreator:
    """Returns a function that makes `env` from an `EnvContext`.

    Names are looked up here, so that a worker needs none of this process's registrations.
    """
    if env is None:
        raise ConfigError("No environment is given. Set 'env', for example to 'CartPole-v1'.")
    if isinstance(env, str):
        return _creator_named(env)
    if not callable(env):
        raise ConfigError(
            f"'env' must be a name, a class or a function of env_config, not {describe(env)}. "
            "Each worker makes its own environments, so one that is already made will not do."
        )
    return functools.partial(_call_users_creator, env)


def _creator_named(name: str) -> EnvCreator:
    if registered := ENVS.find(name):
        return env_creator_for(registered)
    if ":" in name:
        module, _, attribute = name.partition(":")
        if all(part.isidentifier() for part in attribute.split(".")):
            return env_creator_for(import_object(name))
        if module not in sys.modules:  # Gymnasium's form: importing registers the id.
            import_object(f"{module}:__name__")
        return _creator_named(attribute)
    library, _, env_id = name.partition("/")
    if library == "envpool":
        known = import_extra("envpool", "envpool", name).list_all_envs()
        _refuse_unknown(name, [f"envpool/{env_id}" for env_id in known])
        return functools.partial(_make_envpool, env_id)
    if library == "gym":
        registry = import_extra("gym", "gym", name).envs.registry
        _refuse_unknown(name, [f"gym/{env_id}" for env_id in registry])
        return functools.partial(_make_old_gym, registry[env_id])
    if is_atari(name):
        import_extra("ale_py", "atari", name)
    if name not in gymnasium.registry and "gym" in sys.modules:
        old_spec = sys.modules["gym"].envs.registry.get(name)
        if old_spec is not None:
            return functools.partial(_make_old_gym, old_spec)
    _refuse_unknown(name, [*gymnasium.registry, *ENVS.names()])
    return functools.partial(
        _make_atari if is_atari(name) else make_from_spec, gymnasium.registry[name]
    )


def _refuse_unknown(name: str, known: list[str]) -> None:
    if name not in known:
        raise ConfigError(f"Unknown environment {name!r}. {suggest(name, known)}")


def _call_users_creator(creator: Callable[..., Any], context: EnvContext) -> Any:
    """Passes `env_config` whole, or as keywords to a class written in Gymnasium's style."""
    signature = inspect.signature(creator)
    name = f"{getattr(creator, '__name__', creator)}{signature}"
    is_class = inspect.isclass(creator)
    first = next(iter(signature.parameters.values()), None)
    if first is not None and first.kind <= first.VAR_POSITIONAL:
        is_named = first.name.strip("_") in _NAMES_OF_A_CONFIG or first.kind is first.VAR_POSITIONAL
        if is_named or not is_class:
            return creator(context)
        if first.default is first.empty and first.name not in context:
            try:
                return creator(context)
            except Exception as error:
                raise ConfigError(
                    f"{name} failed when it was given all of 'env_config' as {first.name!r}: "
                    f"{error!r}. If that is a setting, add it to 'env_config'."
                ) from error
    try:
        signature.bind(**context)
    except TypeError as error:
        raise ConfigError(f"'env_config' does not fit {name}: {error}.") from None
    return creator(**context)


def _made_by(make: Callable[..., Any], name: str, context: EnvContext, **defaults: Any) -> Any:
    """Calls `make` with `env_config` as keywords, and turns its errors into `ConfigError`."""
    try:
        return make(**{**defaults, **context})
    except (gymnasium.error.Error, ImportError) as error:
        raise ConfigError(f"Cannot make the environment {name!r}: {error}") from error
    except Exception as error:
        if not context:
            raise
        raise ConfigError(f"'env_config' does not fit {name!r}: {error}") from error


def make_from_spec(spec: EnvSpec, context: EnvContext) -> Any:
    return _made_by(functools.partial(gymnasium.make, spec), spec.id, context)


def _make_old_gym(spec: Any, context: EnvContext) -> Any:
    import gym

    # Gym's checker uses names that NumPy 2 has removed.
    return _made_by(functools.partial(gym.make, spec), spec.id, context, disable_env_checker=True)


def _make_atari(spec: EnvSpec, context: EnvContext) -> Any:
    return _made_by(functools.partial(make_atari, spec, context.num_envs), spec.id, context)


def _make_envpool(env_id: str, context: EnvContext) -> Any:
    import envpool

    seed = secrets.randbits(30) if context.seed is None else context.seed
    make = functools.partial(envpool.make_gymnasium, env_id, num_envs=context.num_envs)
    return _made_by(make, env_id, context, seed=seed)
