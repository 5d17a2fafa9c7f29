"""Distributions over Box actions."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from rollflow.core.errors import ConfigError
from rollflow.distributions.base import ArrayDistribution
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_LOG_STD_RANGE = -20.0, 2.0


class DiagGaussian(ArrayDistribution):
    """The distribution of a Box action. Its inputs are the means, then the log deviations."""

    def __init__(self, inputs: Tensor, model: Any = None, space: Any = None) -> None:
        super().__init__(inputs, model, space)
        size = inputs.shape[1] // 2
        self.mean, self.log_std = inputs[:, :size], inputs[:, size:]

    @cached_property
    def std(self) -> Tensor:
        return ops.exp(self.log_std)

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


def _size_within_bounds(kind: str, space: Any) -> int:
    if not isinstance(space, spaces.Box):
        other = "DQN" if isinstance(space, spaces.Discrete) else "PPO"
        raise ConfigError(f"{kind} needs a Box of actions, not {space}. Use {other} for those.")
    if not (space.is_bounded() and (space.low < space.high).all()):
        raise ConfigError(
            f"{kind} squashes actions between their bounds, and {space} has no finite range. "
            "Give it one, or use PPO."
        )
    return math.prod(space.shape)


def _centre_and_reach(like: Tensor, space: Any) -> tuple[Tensor, Tensor]:
    low, high = (-1, 1) if space is None else (space.low, space.high)
    halves = np.ravel(high) / 2 + np.ravel(low) / 2, np.ravel(high) / 2 - np.ravel(low) / 2
    return ops.constant(like, halves[0]), ops.constant(like, halves[1])


class Deterministic(ArrayDistribution):
    """One action for each row: the tanh of the inputs, stretched to the bounds of `space`.

    It has no density, so a policy explores by adding noise to it.
    """

    @staticmethod
    def required_model_output_shape(action_space: Any, model_config: Any = None) -> int:
        return _size_within_bounds("A deterministic actor", action_space)

    def unit_sample(self) -> Tensor:
        """Returns the actions as `[rows, size]`, from -1 to 1. Gradients pass through them."""
        return ops.tanh(self.inputs)

    def deterministic_sample(self) -> Tensor:
        centre, reach = _centre_and_reach(self.inputs, self.space)
        return self._as_action(centre + reach * self.unit_sample())

    def sample(self, rng: np.random.Generator | None = None) -> Tensor:
        return self.deterministic_sample()

    def logp(self, actions: Tensor) -> Tensor:
        raise ConfigError(
            "A deterministic action has no log-probability. To explore with one, return a rule "
            "such as GaussianNoise from make_exploration."
        )


class SquashedGaussian(DiagGaussian):
    """A Gaussian through tanh, stretched to the bounds of `space` if there is one.

    Its densities are those in [-1, 1], so that an entropy target does not depend on the bounds.
    """

    def __init__(self, inputs: Tensor, model: Any = None, space: Any = None) -> None:
        super().__init__(inputs, model, space)
        self.log_std = ops.clip(self.log_std, *_LOG_STD_RANGE)

    @staticmethod
    def required_model_output_shape(action_space: Any, model_config: Any = None) -> int:
        return 2 * _size_within_bounds("SAC's Gaussian", action_space)

    def _as_action(self, flat: Tensor) -> Tensor:
        centre, reach = _centre_and_reach(self.inputs, self.space)
        return super()._as_action(centre + reach * ops.tanh(flat))

    def logp(self, actions: Tensor) -> Tensor:
        centre, reach = _centre_and_reach(self.inputs, self.space)
        unit = ops.clip((self._as_flat(actions) - centre) / reach, -1 + 1e-6, 1 - 1e-6)
        return self._logp_before_tanh(0.5 * ops.log((1 + unit) / (1 - unit)))

    def unit_sample_and_logp(self, rng: np.random.Generator | None = None) -> tuple[Tensor, Tensor]:
        """Draws actions from -1 to 1, as `[rows, size]`, and returns them and their log densities.

        The densities are `[rows]`. The draw is reparameterised, so gradients pass through both.
        """
        drawn = self.mean + self.std * ops.normal_like(self.mean, rng)
        return ops.tanh(drawn), self._logp_before_tanh(drawn)

    def _logp_before_tanh(self, drawn: Tensor) -> Tensor:
        z = (drawn - self.mean) / self.std
        # log(1 - tanh²), in a form that stays finite where tanh rounds to 1.
        slope = 2 * (math.log(2) - drawn - ops.softplus(-2 * drawn))
        return -ops.sum_last(0.5 * z * z + self.log_std + _HALF_LOG_2PI + slope)

    def entropy(self) -> Tensor:
        raise NotImplementedError("A squashed Gaussian's entropy has no closed form.")
