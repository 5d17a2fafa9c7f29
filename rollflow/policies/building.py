"""Making a policy class out of plain functions, with the signatures that RLlib 1.x gave them."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from rollflow.core.errors import ConfigError, check_names, describe, suggest
from rollflow.core.imports import calling_module
from rollflow.core.settings import Config, merged
from rollflow.learning.hyper import is_pure, pure
from rollflow.policies.config import PolicyConfig
from rollflow.policies.policy import Policy

_SPACES_AND_CONFIG = ("policy", "observation_space", "action_space", "config")
# Each function's method, and the arguments it is called with.
_FUNCTIONS = {
    "loss_fn": ("loss", ("policy", "model", "dist_class", "train_batch")),
    "stats_fn": ("stats", ("policy", "train_batch")),
    "postprocess_fn": (
        "postprocess_trajectory",
        ("policy", "batch", "other_agent_batches", "episode"),
    ),
    "extra_action_out_fn": (
        "extra_action_out",
        ("policy", "input_dict", "state", "model", "action_dist"),
    ),
    "optimizer_fn": ("make_optimizer", ("policy", "config")),
    "make_model": ("make_model", _SPACES_AND_CONFIG),
    "before_init": ("before_init", _SPACES_AND_CONFIG),
    "after_init": ("after_init", _SPACES_AND_CONFIG),
}
_OTHER_PARTS = ("framework", "mixins", "get_default_config", "hyper_keys")


def updated_policy_class(base: Any, name: str | None, changes: Mapping[str, Any]) -> Any:
    """Returns a subclass of `base` whose methods are the functions in `changes`."""
    for key in changes.keys() - {*_FUNCTIONS, *_OTHER_PARTS}:
        raise ConfigError(
            f"A policy has no part {key!r}. {suggest(key, [*_FUNCTIONS, *_OTHER_PARTS])}"
        )
    given = {key: value for key, value in changes.items() if value is not None}
    members: dict[str, Any] = {"__module__": calling_module()}
    for key, (method, arguments) in _FUNCTIONS.items():
        if key in given:
            members[method] = _as_method(key, given[key], arguments)
    if getattr(given.get("postprocess_fn"), "works_on_fragments", False):
        members["postprocess_fragment"] = members["postprocess_trajectory"]
        members["postprocess_trajectory"] = Policy.postprocess_trajectory
    if "hyper_keys" in given:
        members["hyper_keys"] = (*base.hyper_keys, *check_names("hyper_keys", given["hyper_keys"]))
    if "framework" in given or "get_default_config" in given:
        members["get_default_config"] = staticmethod(_defaults(base, given))
    if mixins := tuple(given.get("mixins", ())):
        # A mixin's own `__init__` takes what its author likes, so it is theirs to call.
        members["__init__"] = base.__init__
    return type(name or base.__name__, (*mixins, base), members)


def _as_method(key: str, function: Any, arguments: tuple[str, ...]) -> Callable[..., Any]:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        wanted = f"({', '.join(arguments)})"
        raise ConfigError(
            f"{key} must be a function of {wanted}, not {describe(function)}."
        ) from None
    if key == "make_model":
        return lambda p: function(p, p.observation_space, p.action_scaling.space, p.config)
    if "config" in arguments:
        return lambda policy: function(policy, *(getattr(policy, name) for name in arguments[1:]))
    if inspect.isfunction(function):
        return function

    def method(*given: Any) -> Any:  # A partial or a callable object would not be given `self`.
        return function(*given)

    return pure(method) if is_pure(function) else method


def _defaults(base: Any, given: Mapping[str, Any]) -> Callable[[], Config]:
    framework = {"framework": given["framework"]} if "framework" in given else {}
    PolicyConfig.read(framework)
    own = given.get("get_default_config", dict)
    if not callable(own):
        raise ConfigError(f"get_default_config must be a function, not {describe(own)}.")
    return lambda: merged(merged(base.get_default_config(), own()), framework)
