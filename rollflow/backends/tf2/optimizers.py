"""The optimizers that step a model's flat weights."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rollflow.backends.tf2 import devices
from rollflow.backends.tf2.weights import FlatWeights
from rollflow.core.errors import ConfigError, describe
from rollflow.learning.hyper import Hyper
from rollflow.learning.update_rules import UpdateRule, restored_state, saved_state


class BuiltInOptimizer:
    """An update rule, and its state as plain tensors."""

    def __init__(self, weights: FlatWeights, rule: UpdateRule, device: str) -> None:
        self._weights = weights
        self._rule = rule
        self._device = device
        self.kind = rule.kind
        self.set_state({})

    def step(
        self, flat: tf.Tensor, tensors: Sequence[tf.Tensor], gradient: tf.Tensor, lr: tf.Tensor
    ) -> list[tf.Tensor]:
        return self._rule.step(flat, tensors, gradient, lr)

    def updating(self, keep: bool = True) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # It has no variables, so nothing to undo.

    def over(self, weights: FlatWeights, device: str) -> "BuiltInOptimizer":
        moved = BuiltInOptimizer(weights, self._rule, device)
        moved.set_state(self.get_state())
        return moved

    def get_state(self) -> dict[str, Any]:
        return saved_state(self._rule, self._weights.layout, [t.numpy() for t in self.tensors])

    def set_state(self, state: Mapping[str, Any]) -> None:
        arrays = restored_state(self._rule, self._weights.layout, state)
        self.tensors = [devices.upload(array, self._device) for array in arrays]


class UsersOptimizer:
    """Any Keras optimizer. When `hyper["lr"]` moves, its rate moves in step."""

    def __init__(self, weights: FlatWeights, hyper: Hyper, optimizer: Any, lr: float) -> None:
        if not isinstance(optimizer, keras.Optimizer):
            raise ConfigError(f"Wanted one keras.Optimizer, not {describe(optimizer)}.")
        self._weights = weights
        self._hyper = hyper
        self._optimizer = optimizer
        self.kind = f"keras.optimizers.{type(optimizer).__name__}"
        if not optimizer.built:
            # Frozen ones too, since it cannot be given more once they are thawed.
            frozen = [variable for variable in weights.untrained if variable.dtype == "float32"]
            optimizer.build([*self._variables(), *frozen])
        self._has_schedule = not isinstance(optimizer.learning_rate, keras.Variable)
        self._share = float(optimizer.learning_rate) / lr if lr else 1.0
        self._lr = lr
        self.tensors: list[tf.Tensor] = []

    def _variables(self) -> list[keras.Variable]:
        return [weight.variable for weight in self._weights.trained.values()]

    def step(
        self, flat: tf.Tensor, tensors: Sequence[tf.Tensor], gradient: tf.Tensor, lr: tf.Tensor
    ) -> list[tf.Tensor]:
        """It works on the variables themselves."""
        for variable, value in zip(self._variables(), self._weights.split(flat), strict=True):
            variable.assign(value)
        self._optimizer.apply(self._weights.split(gradient), self._variables())
        return [self._weights.join(self._variables())]

    @contextlib.contextmanager
    def updating(self, keep: bool = True) -> Iterator[None]:
        """Undoes its steps if the block fails, or if they are not to be kept."""
        if self._lr != self._hyper.value("lr"):
            if self._has_schedule:
                raise ConfigError(
                    f"'lr' has changed, but this {self.kind} has a schedule of its own. "
                    "Use one of the two."
                )
            self._lr = self._hyper.value("lr")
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
        """Its moments and its count. The rate is left out, since that comes from the config."""
        return [v for v in self._optimizer.variables if v is not self._optimizer.learning_rate]

    def over(self, weights: FlatWeights, device: str) -> "UsersOptimizer":
        self._weights = weights
        return self

    def get_state(self) -> dict[str, Any]:
        return {"own": [np.array(variable) for variable in self._own()]}

    def set_state(self, state: Mapping[str, Any]) -> None:
        if [np.shape(saved) for saved in state["own"]] != [tuple(v.shape) for v in self._own()]:
            raise ValueError(f"The saved state of {self.kind} does not fit its variables.")
        for variable, saved in zip(self._own(), state["own"], strict=True):
            variable.assign(saved)
