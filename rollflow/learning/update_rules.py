"""The built-in optimizers, and the flat vector of weights that they step."""

import contextlib
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollflow.core.errors import ConfigError, check_same_arrays
from rollflow.core.settings import Config
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor

_BETA1, _BETA2 = 0.9, 0.999


class FlatLayout:
    """Where each trained weight lies in the flat vector."""

    def __init__(self, shapes: Mapping[str, Sequence[int]]) -> None:
        self.shapes = {name: tuple(shape) for name, shape in shapes.items()}
        self.sizes = [math.prod(shape) for shape in self.shapes.values()]
        self.size = sum(self.sizes)
        self._starts = list(itertools.accumulate(self.sizes, initial=0))

    def split(self, flat: np.ndarray) -> dict[str, np.ndarray]:
        """Returns a view of `flat` for each weight."""
        places = zip(self.shapes.items(), itertools.pairwise(self._starts), strict=True)
        return {name: flat[start:end].reshape(shape) for (name, shape), (start, end) in places}

    def join(self, arrays: Mapping[str, np.ndarray], what: str) -> np.ndarray:
        """Returns one vector. If the arrays do not fit, the error calls them `what`."""
        flat = np.empty(self.size, np.float32)
        parts = self.split(flat)
        check_same_arrays(arrays, parts, what)
        for name, part in parts.items():
            part[...] = arrays[name]
        return flat


def trained_layout(model: Any, weights: Mapping[str, Any]) -> FlatLayout:
    """Lays out a model's trained weights. Raises `ConfigError` unless they are all float32."""
    if not weights:
        raise ConfigError(f"{type(model).__name__} has no weights to train.")
    for name, weight in weights.items():
        if not str(weight.dtype).endswith("float32"):
            raise ConfigError(f"The weight {name} is {weight.dtype}. Use float32.")
    return FlatLayout({name: weight.shape for name, weight in weights.items()})


class BuiltInOptimizer:
    """The base of the built-in optimizers, whose `step` is a pure function in `ops`.

    `step(flat, state, gradient, lr)` returns the new weights and then the new state. The state,
    kept in `tensors`, is one flat tensor for each name in `moments` and then a step count.
    """

    kind: str
    moments: tuple[str, ...]
    tensors: Sequence[Tensor] = ()

    def attach(self, weights: Any) -> None:
        """Steps a backend's `FlatWeights` from now on. Each weight keeps its moments."""
        saved = self.get_state() if self.tensors else {}
        self._weights = weights
        self.set_state(saved)

    def transaction(self, keep: bool = True) -> contextlib.AbstractContextManager[None]:
        """Does nothing, since `step` changes nothing that would have to be undone."""
        return contextlib.nullcontext()

    def get_state(self) -> dict[str, Any]:
        """Returns the moments by weight name, which is the same in every backend."""
        *flats, steps = map(self._weights.download, self.tensors)
        moments = zip(self.moments, map(self._weights.layout.split, flats), strict=True)
        return {**dict(moments), "steps": int(steps)}

    def set_state(self, saved: Mapping[str, Any]) -> None:
        """Restores the moments. Those of a weight that `saved` lacks start at zero."""
        layout = self._weights.layout
        flats = [np.zeros(layout.size, np.float32) for _ in self.moments]
        for moment, flat in zip(self.moments, flats, strict=True):
            for name, part in layout.split(flat).items():
                if name in saved.get(moment, ()) and saved[moment][name].shape == part.shape:
                    part[...] = saved[moment][name]
        # The step count is a double: in single precision 1 - 0.999 is wrong in the fifth digit.
        steps = np.array(saved.get("steps", 0), np.float64)
        self.tensors = [self._weights.upload(array) for array in (*flats, steps)]


class Adam(BuiltInOptimizer):
    """Adam (Kingma and Ba 2015)."""

    kind = "adam"
    moments = ("mean", "square")

    def __init__(self, config: Config) -> None:
        self._epsilon = config["adam_epsilon"]

    def step(
        self, flat: Tensor, state: Sequence[Tensor], gradient: Tensor, lr: Tensor
    ) -> list[Tensor]:
        mean, square, steps = state
        steps = steps + 1
        mean = ops.lerp(mean, gradient, 1 - _BETA1)
        square = ops.lerp(square, gradient * gradient, 1 - _BETA2)
        rate = lr / ops.to_float(1 - _BETA1**steps)
        spread = ops.sqrt(square / ops.to_float(1 - _BETA2**steps)) + self._epsilon
        return [flat - rate * mean / spread, mean, square, steps]


class RMSProp(BuiltInOptimizer):
    """RMSProp (Tieleman and Hinton 2012), with epsilon outside the root, as PyTorch has it."""

    kind = "rmsprop"
    moments = ("square",)

    def __init__(self, config: Config) -> None:
        self._decay, self._epsilon = config["rmsprop_decay"], config["rmsprop_epsilon"]

    def step(
        self, flat: Tensor, state: Sequence[Tensor], gradient: Tensor, lr: Tensor
    ) -> list[Tensor]:
        square, steps = state
        square = ops.lerp(square, gradient * gradient, 1 - self._decay)
        return [flat - lr * gradient / (ops.sqrt(square) + self._epsilon), square, steps + 1]


def built_in_optimizer(config: Config) -> BuiltInOptimizer:
    """Returns the optimizer that `opt_type` names."""
    return Adam(config) if config["opt_type"] == "adam" else RMSProp(config)
