"""`build_policy_class`, `with_updates`, and the mixins that RLlib 1.x's policies are made with."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from rollflow.core.errors import ConfigError, suggest
from rollflow.core.imports import calling_module
from rollflow.core.settings import Config, merged
from rollflow.policies.methods.ppo import PPOPolicy
from rollflow.rllib.members import OWN_GRADIENTS
from rollflow.rllib.policies.gradient import (
    GradientPolicy,
    TFPolicy,
    TorchPolicy,
    spaces_and_config,
)

_OWN_ACTIONS = "Override compute_actions in a subclass."
UNSUPPORTED = {
    "action_sampler_fn": _OWN_ACTIONS,
    "action_distribution_fn": _OWN_ACTIONS,
    "compute_gradients_fn": OWN_GRADIENTS,
    "gradients_fn": OWN_GRADIENTS,
    "apply_gradients_fn": OWN_GRADIENTS,
    "get_batch_divisibility_req": "A loss gets no padding, so leave it out.",
}
"""Arguments that are refused, with the advice for each."""
_AFTER_THE_MODEL = "before_loss_init", "_after_loss_init", "after_init"
_STATISTICS = "stats_fn", "grad_stats_fn", "extra_learn_fetches_fn"
PARTS = (
    *_AFTER_THE_MODEL,
    *_STATISTICS,
    *"""
    loss_fn postprocess_fn extra_action_out_fn extra_action_fetches_fn optimizer_fn
    extra_grad_process_fn validate_spaces before_init make_model make_model_and_action_dist mixins
    get_default_config framework obs_include_prev_action_reward
    """.split(),
)


def apply_grad_clipping(policy: Any, optimizer: Any, loss: Any) -> dict[str, Any]:
    """Stands for clipping by `grad_clip`, which every policy does."""
    return {}


def _members(parts: Mapping[str, Any], base: Any) -> dict[str, Any]:
    def __init__(self: Any, observation_space: Any, action_space: Any, config: Config) -> None:
        self.config, given = config, (observation_space, action_space, config)
        for name in parts.keys() & {"validate_spaces", "before_init"}:
            parts[name](self, *given)
        made: Any = parts.get("make_model_and_action_dist") or parts.get("make_model")
        if made is not None:  # Seeded, and again for each copy of the model.
            self._users_model = lambda: _first(made(self, *spaces_and_config(self)))
        if "make_model_and_action_dist" in parts:
            config["model"]["custom_action_dist"] = _users_distribution(made(self, *given)[1])
        base.__init__(self, *given)
        for name in _AFTER_THE_MODEL:
            parts.get(name, lambda *_: None)(self, *spaces_and_config(self))

    def extra_grad_info(self: Any, train_batch: Any) -> dict[str, Any]:
        own = parts.get("stats_fn", base.extra_grad_info)(self, train_batch)
        more = parts.get("grad_stats_fn", lambda *_: {})(self, train_batch, None)
        return {**own, **more, **parts.get("extra_learn_fetches_fn", lambda _: {})(self)}

    members: dict[str, Any] = {"__init__": __init__}
    if parts.keys() & _STATISTICS:
        members["extra_grad_info"] = extra_grad_info
    for name, method in (("loss_fn", "loss"), ("postprocess_fn", "postprocess_trajectory")):
        if name in parts:
            members[method] = _as_method(parts[name])
    if extras := parts.get("extra_action_out_fn") or parts.get("extra_action_fetches_fn"):
        count = len(inspect.signature(extras).parameters)
        members["extra_action_out"] = lambda *given: extras(*given[:count])
    if "optimizer_fn" in parts:
        members["optimizer"] = lambda self: parts["optimizer_fn"](self, spaces_and_config(self)[2])
    if "get_default_config" in parts:
        members["rllib_defaults"] = merged(base.rllib_defaults, parts["get_default_config"]())
    return (
        members | {"makes_own_model": True}
        if parts.keys() & {"make_model", "make_model_and_action_dist"}
        else members
    )


def _first(made: Any) -> Any:
    return made[0] if isinstance(made, tuple) else made


def _users_distribution(kind: Any) -> Any:
    """Returns a distribution's class, or None if the action space's usual one is the same."""
    is_ours = getattr(kind, "func", kind).__module__.startswith("rollflow.")
    return None if is_ours and kind.__name__ != "Deterministic" else kind


def _as_method(function: Callable[..., Any]) -> Callable[..., Any]:
    return function if inspect.isfunction(function) else lambda *given: function(*given)


def with_updates(cls: Any, name: str | None = None, **changes: Any) -> Any:
    """Returns a subclass with other values for any of `build_policy_class`'s arguments."""
    parts = {key: value for key, value in changes.items() if value is not None}
    for key in parts.keys() - PARTS:
        raise ConfigError(
            f"A policy cannot have {key!r}. {UNSUPPORTED.get(key) or suggest(key, PARTS)}"
        )
    if parts.get("extra_grad_process_fn", apply_grad_clipping) is not apply_grad_clipping:
        raise ConfigError(
            f"'extra_grad_process_fn' can only be apply_grad_clipping. {OWN_GRADIENTS}"
        )
    # What is replaced must not run as well, so the class is built again from all its parts.
    base, earlier = vars(cls).get("built_from", (cls, {}))
    parts = earlier | parts
    members = _members(parts, base) | {"__module__": calling_module(), "built_from": (base, parts)}
    mixins = [mixin for mixin in parts.get("mixins", ()) if not issubclass(base, mixin)]
    return type(base)(name or cls.__name__, (*mixins, base), members)


GradientPolicy.with_updates = classmethod(with_updates)  # type: ignore[method-assign,assignment]


def build_policy_class(name: str, framework: str, *, loss_fn: Any, **parts: Any) -> Any:
    """Returns a policy class that is made of plain functions with RLlib's signatures."""
    base = TorchPolicy if framework == "torch" else TFPolicy
    return with_updates(base, name, loss_fn=loss_fn, **parts)


def build_torch_policy(name: str, **parts: Any) -> Any:
    """Does `build_policy_class` for PyTorch."""
    return build_policy_class(name, "torch", **parts)


def build_tf_policy(name: str, **parts: Any) -> Any:
    """Does `build_policy_class` for TensorFlow."""
    return build_policy_class(name, "tf2", **parts)


def _follow(policy: Any, name: str, value: float, schedule: Any) -> None:
    policy.config |= {name: value, f"{name}_schedule": schedule}
    if hasattr(policy, "hyper"):
        policy.hyper[name] = value
        policy.on_global_var_update({})


class LearningRateSchedule:
    """Sets `cur_lr` and its schedule."""

    def __init__(self, lr: float, lr_schedule: Any) -> None:
        _follow(self, "lr", lr, lr_schedule)


class EntropyCoeffSchedule:
    """Sets `entropy_coeff` and its schedule."""

    def __init__(self, entropy_coeff: float, entropy_coeff_schedule: Any) -> None:
        _follow(self, "entropy_coeff", entropy_coeff, entropy_coeff_schedule)


class KLCoeffMixin:
    """Gives a policy `kl_coeff`, and `update_kl` to adapt it."""

    update_kl = PPOPolicy.update_kl

    def __init__(self, config: Config) -> None:
        _follow(self, "kl_coeff", config["kl_coeff"], None)


class ValueNetworkMixin:
    """Stands for `_value`, which every policy has."""

    def __init__(self, *spaces_and_config: Any) -> None:
        """Takes what RLlib's took."""
