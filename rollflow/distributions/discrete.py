"""Distributions over Discrete and MultiBinary actions."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import numpy as np

from rollflow.distributions.base import ArrayDistribution, Distribution
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor


class Categorical(Distribution):
    """The distribution of a Discrete action. Its inputs are the logits."""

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


class Bernoulli(ArrayDistribution):
    """The distribution of a MultiBinary action. Its inputs are one logit for each bit."""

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
