"""The `multiagent` config: which policies there are, and which agent each one plays."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from gymnasium import Space

from rollflow.batches import DEFAULT_POLICY_ID
from rollflow.core.errors import ConfigError, check_choice, check_names, describe, suggest
from rollflow.core.imports import import_object
from rollflow.core.settings import Config, refuse_unknown_keys
from rollflow.envs.multi_agent import AgentID
from rollflow.envs.spaces import as_gymnasium_space
from rollflow.policies import Policy

MULTIAGENT_DEFAULTS = {
    "policies": None,
    "policy_mapping_fn": None,
    "policies_to_train": None,
    "count_steps_by": "env_steps",
}


class PolicySpec(NamedTuple):
    """One policy's class, spaces and config. Any that is None comes from the trainer or agents."""

    policy_class: Any = None
    observation_space: Space | None = None
    action_space: Space | None = None
    config: Config | None = None
    """Laid over the trainer's."""


def read_multiagent(config: Config) -> dict[str, Any]:
    """Returns all the keys of `config["multiagent"]`, checked, with `policies` as specs by id."""
    given = config.get("multiagent") or {}
    if not isinstance(given, Mapping):
        raise ConfigError(f"'multiagent' must be a dictionary, not {describe(given)}.")
    refuse_unknown_keys(given, MULTIAGENT_DEFAULTS, "multiagent.")
    settings: dict[str, Any] = {**MULTIAGENT_DEFAULTS, **given}
    settings["policies"] = as_specs(settings["policies"] or [DEFAULT_POLICY_ID])
    by = settings["count_steps_by"]
    check_choice("'multiagent.count_steps_by'", by, ("env_steps", "agent_steps"))
    if (trained := settings["policies_to_train"]) is not None:
        settings["policies_to_train"] = as_ids("'multiagent.policies_to_train'", trained)
    return settings


def count_steps_by(config: Config) -> str:
    """Returns the unit of a config's `train_batch_size`: `env_steps` or `agent_steps`."""
    return (config.get("multiagent") or {}).get("count_steps_by", "env_steps")


def check_is_known(policy_id: str, known: Collection[str]) -> None:
    """Raises `ConfigError` unless a policy has this id."""
    if policy_id not in known:
        raise ConfigError(f"Unknown policy {policy_id!r}. {suggest(policy_id, known)}")


def as_ids(name: str, ids: Any) -> list[str]:
    """Returns the collection called `name` as a checked list of policy ids."""
    if not isinstance(ids, Collection):
        raise ConfigError(f"{name} must hold policy ids, not {describe(ids)}.")
    for policy_id in check_names(name, ids):
        if not isinstance(policy_id, str):
            raise ConfigError(f"A policy id is a string, but {name} has {describe(policy_id)}.")
    # A set's order differs between processes.
    return sorted(ids) if isinstance(ids, set | frozenset) else list(ids)


def as_specs(policies: Any) -> dict[str, PolicySpec]:
    """Returns `PolicySpec`s by id, from a collection of ids or any accepted form of specs."""
    ids = as_ids("'multiagent.policies'", policies)
    if not ids:
        raise ConfigError("There must be at least one policy.")
    return {i: _as_spec(i, policies[i] if isinstance(policies, Mapping) else None) for i in ids}


def _as_spec(policy_id: str, given: Any) -> PolicySpec:
    if isinstance(given, Mapping):
        refuse_unknown_keys(given, PolicySpec._fields, f"multiagent.policies.{policy_id}.")
        spec = PolicySpec(**given)
    elif isinstance(given, tuple | list) and len(given) == len(PolicySpec._fields):
        spec = PolicySpec(*given)
    elif all(hasattr(given, field) for field in PolicySpec._fields):  # RLlib's own.
        spec = PolicySpec(*(getattr(given, field) for field in PolicySpec._fields))
    elif given is None or isinstance(given, type):
        spec = PolicySpec(given)
    else:
        raise ConfigError(
            f"Policy {policy_id!r} must be a PolicySpec, or (policy_class, observation_space, "
            f"action_space, config), not {describe(given)}."
        )
    cls, config = spec.policy_class, spec.config
    cls = import_object(cls) if isinstance(cls, str) else cls
    if cls is not None and not (isinstance(cls, type) and issubclass(cls, Policy)):
        raise ConfigError(f"Policy {policy_id!r} needs a Policy class, not {describe(cls)}.")
    if not isinstance(config, Mapping | None):
        raise ConfigError(
            f"Policy {policy_id!r} needs a config dictionary, not {describe(config)}."
        )
    spaces = [as_gymnasium_space(s) for s in (spec.observation_space, spec.action_space)]
    for space in spaces:
        if not isinstance(space, Space | None):
            raise ConfigError(
                f"Policy {policy_id!r} needs Gymnasium spaces, not {describe(space)}."
            )
    return PolicySpec(cls, spaces[0], spaces[1], config)


class PolicyMapping:
    """Calls a `policy_mapping_fn` with the arguments that it takes, and checks its result.

    Without a function, all agents get the only policy, or the one that was `lone` at the start.
    """

    def __init__(self, function: Any, policy_ids: Collection[str], lone: str | None = None) -> None:
        self.function = import_object(function) if isinstance(function, str) else function
        self.policy_ids = list(policy_ids)
        if function is None and len(self.policy_ids) > 1 and self.policy_ids[0] != lone:
            raise ConfigError(
                f"There are several policies ({', '.join(self.policy_ids)}), so a "
                "'policy_mapping_fn' must say which one plays each agent."
            )
        self._map = _with_all_arguments(self.function) if function is not None else None

    def __call__(self, agent: AgentID, episode: Any, worker: Any) -> str:
        if self._map is None:
            return self.policy_ids[0]
        name = self._map(agent, episode, worker)
        if not isinstance(name, str) or name not in self.policy_ids:
            hint = suggest(name, self.policy_ids)
            raise ConfigError(
                f"'policy_mapping_fn' maps the agent {agent!r} to the unknown policy {name!r}. "
                f"The policies are {', '.join(map(repr, self.policy_ids[:20]))}"
                + (", and more." if self.policy_ids[20:] else ".")
                + (f" {hint}" if hint.startswith("Did") else "")
            )
        return str(name)


def _with_all_arguments(function: Any) -> Callable[[AgentID, Any, Any], Any]:
    wanted = "'policy_mapping_fn' must be a function of (agent_id, episode, worker), or fewer"
    if not callable(function):
        raise ConfigError(f"{wanted}, not {describe(function)}.")
    try:
        signature = inspect.signature(function)
    except ValueError:  # Such as `str`.
        return lambda agent, episode, worker: function(agent)
    # A parameter with a default and another name, as in `dict.get`, is not ours to fill.
    names, parameters = ("episode", "worker"), list(signature.parameters.values())[1:]
    required = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty]
    by_place = [p.name if p.name in names else n for p, n in zip(required, names, strict=False)]
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
    by_name = [n for n in names if n not in by_place and (takes_all or n in signature.parameters)]
    try:
        signature.bind(None, *by_place, **dict.fromkeys(by_name))
    except TypeError:
        raise ConfigError(f"{wanted}, not of {signature}.") from None

    def call(agent: AgentID, episode: Any, worker: Any) -> Any:
        values = {"episode": episode, "worker": worker}
        return function(agent, *(values[n] for n in by_place), **{n: values[n] for n in by_name})

    return call
