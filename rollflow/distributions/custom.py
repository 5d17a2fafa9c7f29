"""Registering and finding a user's own distribution."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space

from rollflow.core.errors import ConfigError
from rollflow.core.registry import Registry
from rollflow.core.settings import Config
from rollflow.distributions.base import Distribution

DISTRIBUTIONS = Registry("distribution")


def register_distribution(name: str, dist_class: Callable[..., Any]) -> None:
    """Lets `name` be used as `model.custom_action_dist`."""
    DISTRIBUTIONS.register(name, dist_class)


def custom_distribution(action_space: Space, model: Config) -> tuple[Callable[..., Any], int]:
    """The `dist_class` that `custom_action_dist` names, and how many inputs it needs."""
    found: Any = DISTRIBUTIONS.resolve(model["custom_action_dist"])
    for method in ("required_model_output_shape", "sample", "logp"):
        if getattr(found, method, None) in (None, getattr(Distribution, method)):
            raise ConfigError(f"The distribution {found.__name__} must define {method}.")
    return for_space(found, action_space, model)


def for_space(kind: Any, action_space: Space, model: Config) -> tuple[Callable[..., Any], int]:
    """Returns a `dist_class` whose instances have this `space`, and how many inputs it needs."""
    size = int(np.prod(kind.required_model_output_shape(action_space, model)))
    if "space" in inspect.signature(kind).parameters:
        return functools.partial(kind, space=action_space), size
    # On a subclass, so that it is there before the constructor has done anything.
    return type(kind.__name__, (kind,), {"space": action_space}), size
