"""Runs a user's Keras optimizer on flat gradients."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rollflow.backends.tf2.flat_weights import FlatWeights
from rollflow.core.errors import ConfigError, describe
from rollflow.learning.hyper import Hyper


class UsersOptimizer:
    """Wraps any Keras optimizer. Its rate is scaled as `hyper[rate]` changes."""

    tensors: Sequence[tf.Tensor] = ()

    def __init__(self, optimizer: Any, hyper: Hyper, rate: str, lr: float) -> None:
        if not isinstance(optimizer, keras.Optimizer):
            raise ConfigError(f"Wanted one keras.Optimizer, not {describe(optimizer)}.")
        self._optimizer, self._hyper, self._rate, self._lr = optimizer, hyper, rate, lr
        self.kind = f"keras.optimizers.{type(optimizer).__name__}"
        self._share = float(optimizer.learning_rate) / lr if lr else 1.0

    def attach(self, weights: FlatWeights) -> None:
        """Steps these weights from now on."""
        self._weights = weights
        if not self._optimizer.built:
            # Frozen ones too, since it cannot be given more once they are thawed.
            frozen = [variable for variable in weights.untrained if variable.dtype == "float32"]
            with tf.device(weights.device):
                self._optimizer.build([*self._variables(), *frozen])

    def _variables(self) -> list[keras.Variable]:
        return [weight.variable for weight in self._weights.trained.values()]

    def step(
        self, flat: tf.Tensor, tensors: Sequence[tf.Tensor], gradient: tf.Tensor, lr: tf.Tensor
    ) -> list[tf.Tensor]:
        """Takes one step on the variables themselves, and returns the new flat weights."""
        for variable, value in zip(self._variables(), self._weights.split(flat), strict=True):
            variable.assign(value)
        self._optimizer.apply(self._weights.split(gradient), self._variables())
        return [self._weights.join(self._variables())]

    @contextlib.contextmanager
    def transaction(self, keep: bool = True) -> Iterator[None]:
        """Follows `hyper[rate]`. Undoes the block's steps if it raises, or without `keep`."""
        if self._lr != self._hyper.value(self._rate):
            if not isinstance(self._optimizer.learning_rate, keras.Variable):
                raise ConfigError(
                    f"{self._rate!r} has changed, but this {self.kind} has a schedule of its own. "
                    "Use one of the two."
                )
            self._lr = self._hyper.value(self._rate)
            self._optimizer.learning_rate = self._share * self._lr
        weights, own = self._weights.read(), [tf.convert_to_tensor(v) for v in self._own()]
        kept = False
        try:
            yield
            kept = keep
        finally:
            if not kept:
                self._weights.write(*weights)
                for variable, saved in zip(self._own(), own, strict=True):
                    variable.assign(saved)

    def _own(self) -> list[keras.Variable]:
        """Returns the moments and the step count. The rate comes from the config instead."""
        return [v for v in self._optimizer.variables if v is not self._optimizer.learning_rate]

    def get_state(self) -> dict[str, Any]:
        return {"own": [np.array(variable) for variable in self._own()]}

    def set_state(self, state: Mapping[str, Any]) -> None:
        if [np.shape(saved) for saved in state["own"]] != [tuple(v.shape) for v in self._own()]:
            raise ValueError(f"The saved state of {self.kind} does not fit its variables.")
        for variable, saved in zip(self._own(), state["own"], strict=True):
            variable.assign(saved)
