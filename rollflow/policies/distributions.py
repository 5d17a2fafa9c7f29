"""Action distributions, written once over `ops`. Inputs have the shape [rows, inputs]."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollflow.core.errors import ConfigError
from rollflow.core.nests import Nest
from rollflow.core.registry import Registry
from rollflow.core.settings import Config
from rollflow.envs.spaces import SpaceLayout
from rollflow.policies import ops
from rollflow.policies.ops import Tensor

DISTRIBUTIONS = Registry("distribution")

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_LOG_STD_RANGE = -20.0, 2.0


def register_distribution(name: str, dist_class: Callable[..., Any]) -> None:
    """Lets `name` be used as `model.custom_action_dist`."""
    DISTRIBUTIONS.register(name, dist_class)


class Distribution:
    """`logp`, `entropy` and `kl` give one number per row. Actions are in the space's own terms."""

    def __init__(self, inputs: Tensor, model: Any = None, space: Any = None) -> None:
        self.inputs = inputs
        self.model = model
        self.space = space

    @staticmethod
    def required_model_output_shape(action_space: Any, model_config: Any = None) -> int:
        """How many inputs the distribution needs per row."""
        raise NotImplementedError

    def sample(self, rng: np.random.Generator | None = None) -> Nest:
        raise NotImplementedError

    def deterministic_sample(self) -> Nest:
        """The most likely action."""
        raise NotImplementedError

    def logp(self, actions: Nest) -> Tensor:
        raise NotImplementedError

    def entropy(self) -> Tensor:
        raise NotImplementedError

    def kl(self, other: Any) -> Tensor:
        """KL(self ‖ other)."""
        raise NotImplementedError


class Categorical(Distribution):
    def __init__(self, inputs: Tensor, model: Any = None, space: Any = None) -> None:
        super().__init__(inputs, model, space)
        self._start = 0 if space is None else int(space.start)

    @staticmethod
    def required_model_output_shape(action_space: Any, model_config: Any = None) -> int:
        return int(action_space.n)

    def sample(self, rng: np.random.Generator | None = None) -> Tensor:
        return self._as_action(ops.argmax(self.inputs + ops.gumbel_like(self.inputs, rng)))

    def deterministic_sample(self) -> Tensor:
        return self._as_action(ops.argmax(self.inputs))

    def _as_action(self, indices: Tensor) -> Tensor:
        return indices + self._start if self._start else indices

    def logp(self, actions: Tensor) -> Tensor:
        indices = ops.to_int(actions)
        return ops.pick(self._log_probs, indices - self._start if self._start else indices)

    def entropy(self) -> Tensor:
        return -ops.sum_last(self._probs * self._log_probs)

    def kl(self, other: Categorical) -> Tensor:
        return ops.sum_last(self._probs * (self._log_probs - other._log_probs))

    @cached_property
    def _log_probs(self) -> Tensor:
        return ops.log_softmax(self.inputs)

    @cached_property
    def _probs(self) -> Tensor:
        return ops.exp(self._log_probs)


class _OverArrays(Distribution):
    """A distribution that works on flat rows, for actions that may have any shape."""

    def _as_action(self, flat: Tensor) -> Tensor:
        return flat if self.space is None else ops.reshape(flat, (-1, *self.space.shape))

    def _as_flat(self, actions: Tensor) -> Tensor:
        return ops.to_float(ops.reshape(actions, (self.inputs.shape[0], -1)))


class DiagGaussian(_OverArrays):
    """The inputs are all the means, then all the log standard deviations."""

    def __init__(self, inputs: Tensor, model: Any = None, space: Any = None) -> None:
        super().__init__(inputs, model, space)
        size = inputs.shape[1] // 2
        self.mean, self.log_std = inputs[:, :size], inputs[:, size:]
        self.std = ops.exp(self.log_std)

    @staticmethod
    def required_model_output_shape(action_space: Any, model_config: Any = None) -> int:
        return 2 * math.prod(action_space.shape)

    def sample(self, rng: np.random.Generator | None = None) -> Tensor:
        return self._as_action(self.mean + self.std * ops.normal_like(self.mean, rng))

    def deterministic_sample(self) -> Tensor:
        return self._as_action(self.mean)

    def logp(self, actions: Tensor) -> Tensor:
        z = (self._as_flat(actions) - self.mean) / self.std
        return -ops.sum_last(0.5 * z * z + self.log_std + _HALF_LOG_2PI)

    def entropy(self) -> Tensor:
        return ops.sum_last(self.log_std + (0.5 + _HALF_LOG_2PI))

    def kl(self, other: DiagGaussian) -> Tensor:
        spread = (self.std**2 + (self.mean - other.mean) ** 2) / (2 * other.std**2)
        return ops.sum_last(other.log_std - self.log_std + spread - 0.5)


class SquashedGaussian(DiagGaussian):
    """A Gaussian through tanh, stretched to the bounds of `space` if there is one.

    Its densities are those in [-1, 1], so that an entropy target does not depend on the bounds.
    """

    def __init__(self, inputs: Tensor, model: Any = None, space: Any = None) -> None:
        super().__init__(inputs, model, space)
        self.log_std = ops.clip(self.log_std, *_LOG_STD_RANGE)
        self.std = ops.exp(self.log_std)

    def _centre_and_reach(self) -> tuple[Tensor, Tensor]:
        low, high = (-1, 1) if self.space is None else (self.space.low, self.space.high)
        halves = np.ravel(high) / 2 + np.ravel(low) / 2, np.ravel(high) / 2 - np.ravel(low) / 2
        return ops.constant(self.inputs, halves[0]), ops.constant(self.inputs, halves[1])

    def _as_action(self, flat: Tensor) -> Tensor:
        centre, reach = self._centre_and_reach()
        return super()._as_action(centre + reach * ops.tanh(flat))

    def logp(self, actions: Tensor) -> Tensor:
        centre, reach = self._centre_and_reach()
        unit = ops.clip((self._as_flat(actions) - centre) / reach, -1 + 1e-6, 1 - 1e-6)
        return self._logp_before_tanh(0.5 * ops.log((1 + unit) / (1 - unit)))

    def unit_sample_and_logp(self, rng: np.random.Generator | None = None) -> tuple[Tensor, Tensor]:
        """A flat action in [-1, 1] that gradients pass through, and its log density."""
        drawn = self.mean + self.std * ops.normal_like(self.mean, rng)
        return ops.tanh(drawn), self._logp_before_tanh(drawn)

    def _logp_before_tanh(self, drawn: Tensor) -> Tensor:
        z = (drawn - self.mean) / self.std
        # log(1 - tanh²), in a form that stays finite where tanh rounds to 1.
        slope = 2 * (math.log(2) - drawn - ops.softplus(-2 * drawn))
        return -ops.sum_last(0.5 * z * z + self.log_std + _HALF_LOG_2PI + slope)

    def entropy(self) -> Tensor:
        raise NotImplementedError("A squashed Gaussian's entropy has no closed form.")


class Bernoulli(_OverArrays):
    """One logit for each bit."""

    @staticmethod
    def required_model_output_shape(action_space: Any, model_config: Any = None) -> int:
        return math.prod(action_space.shape)

    def sample(self, rng: np.random.Generator | None = None) -> Tensor:
        bits = ops.uniform_like(self.inputs, rng) < ops.sigmoid(self.inputs)
        return self._as_action(ops.to_int(bits))

    def deterministic_sample(self) -> Tensor:
        return self._as_action(ops.to_int(self.inputs > 0))

    def logp(self, actions: Tensor) -> Tensor:
        return self._expected_logp(self._as_flat(actions))

    def entropy(self) -> Tensor:
        return -self._expected_logp(ops.sigmoid(self.inputs))

    def kl(self, other: Bernoulli) -> Tensor:
        probs = ops.sigmoid(self.inputs)
        return self._expected_logp(probs) - other._expected_logp(probs)

    def _expected_logp(self, ones: Tensor) -> Tensor:
        return ops.sum_last(ones * self.inputs - ops.softplus(self.inputs))


class _Product(Distribution):
    """Independent parts, whose inputs lie side by side."""

    def __init__(self, inputs: Tensor, model: Any, space: Any, parts: Sequence[Space]) -> None:
        super().__init__(inputs, model, space)
        bounds = itertools.accumulate((input_size(part) for part in parts), initial=0)
        self.parts = [
            _class_for(part)(inputs[:, start:end], model, part)
            for part, (start, end) in zip(parts, itertools.pairwise(bounds), strict=True)
        ]

    def _join(self, actions: list[Tensor]) -> Nest:
        raise NotImplementedError

    def _split(self, actions: Nest) -> list[Tensor]:
        raise NotImplementedError

    def sample(self, rng: np.random.Generator | None = None) -> Nest:
        return self._join([part.sample(rng) for part in self.parts])

    def deterministic_sample(self) -> Nest:
        return self._join([part.deterministic_sample() for part in self.parts])

    def logp(self, actions: Nest) -> Tensor:
        return sum(p.logp(a) for p, a in zip(self.parts, self._split(actions), strict=True))

    def entropy(self) -> Tensor:
        return sum(part.entropy() for part in self.parts)

    def kl(self, other: _Product) -> Tensor:
        return sum(p.kl(q) for p, q in zip(self.parts, other.parts, strict=True))


class MultiCategorical(_Product):
    def __init__(self, inputs: Tensor, model: Any = None, space: Any = None) -> None:
        sizes, starts = (tuple(array.ravel().tolist()) for array in (space.nvec, space.start))
        super().__init__(inputs, model, space, _discrete_spaces(sizes, starts))

    @staticmethod
    def required_model_output_shape(action_space: Any, model_config: Any = None) -> int:
        return int(action_space.nvec.sum())

    def _join(self, actions: list[Tensor]) -> Tensor:
        return ops.reshape(ops.concat([a[:, None] for a in actions]), (-1, *self.space.shape))

    def _split(self, actions: Tensor) -> list[Tensor]:
        flat = ops.reshape(actions, (-1, len(self.parts)))
        return [flat[:, index] for index in range(len(self.parts))]


@functools.cache
def _discrete_spaces(sizes: tuple[int, ...], starts: tuple[int, ...]) -> list[Space]:
    return [spaces.Discrete(n, start=start) for n, start in zip(sizes, starts, strict=True)]


class Nested(_Product):
    """For a Dict or a Tuple: one part per leaf."""

    def __init__(self, inputs: Tensor, model: Any = None, *, layout: SpaceLayout) -> None:
        super().__init__(inputs, model, layout.space, layout.leaves)
        self._layout = layout

    def _join(self, actions: list[Tensor]) -> Nest:
        return self._layout.unflatten(actions)

    def _split(self, actions: Nest) -> list[Tensor]:
        return self._layout.flatten(actions)


def _class_for(leaf: Space) -> type[Distribution]:
    if isinstance(leaf, spaces.Discrete):
        return Categorical
    if isinstance(leaf, spaces.MultiDiscrete):
        return MultiCategorical
    if isinstance(leaf, spaces.MultiBinary):
        return Bernoulli
    if np.dtype(leaf.dtype).kind != "f":
        raise ConfigError(f"The action space {leaf} holds whole numbers. Use a MultiDiscrete.")
    return DiagGaussian


def input_size(leaf: Space) -> int:
    return _class_for(leaf).required_model_output_shape(leaf)


def distribution_for(actions: SpaceLayout) -> Callable[..., Distribution]:
    """The `dist_class` of an action space, to be called with `(dist_inputs, model)`."""
    if actions.nested:
        return functools.partial(Nested, layout=actions)
    return functools.partial(_class_for(actions.space), space=actions.space)


def custom_distribution(action_space: Space, model: Config) -> tuple[Callable[..., Any], int]:
    """The `dist_class` that `custom_action_dist` names, and how many inputs it needs."""
    found: Any = DISTRIBUTIONS.resolve(model["custom_action_dist"])
    for method in ("required_model_output_shape", "sample", "logp"):
        if getattr(found, method, None) in (None, getattr(Distribution, method)):
            raise ConfigError(f"The distribution {found.__name__} must define {method}.")
    size = int(np.prod(found.required_model_output_shape(action_space, model)))
    takes_space = "space" in inspect.signature(found).parameters
    return functools.partial(found, space=action_space) if takes_space else found, size
