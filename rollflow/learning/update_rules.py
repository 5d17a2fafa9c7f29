"""The built-in optimizers, as pure functions of flat tensors."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollflow.core.errors import check_same_arrays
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
        places = zip(self.shapes.items(), itertools.pairwise(self._starts), strict=True)
        return {name: flat[start:end].reshape(shape) for (name, shape), (start, end) in places}

    def join(self, arrays: Mapping[str, np.ndarray], what: str) -> np.ndarray:
        flat = np.empty(self.size, np.float32)
        parts = self.split(flat)
        check_same_arrays(arrays, parts, what)
        for name, part in parts.items():
            part[...] = arrays[name]
        return flat


class Adam:
    """Kingma and Ba 2015. Its state is one flat tensor per name in `moments`, then a step count."""

    kind = "adam"
    moments: tuple[str, ...] = ("mean", "square")

    def __init__(self, config: Config) -> None:
        self._epsilon = config["adam_epsilon"]

    def step(
        self, flat: Tensor, state: Sequence[Tensor], gradient: Tensor, lr: Tensor
    ) -> list[Tensor]:
        """The new weights, then the new state."""
        mean, square, steps = state
        steps = steps + 1
        mean = ops.lerp(mean, gradient, 1 - _BETA1)
        square = ops.lerp(square, gradient * gradient, 1 - _BETA2)
        rate = lr / ops.to_float(1 - _BETA1**steps)
        spread = ops.sqrt(square / ops.to_float(1 - _BETA2**steps)) + self._epsilon
        return [flat - rate * mean / spread, mean, square, steps]


class RMSProp:
    """Tieleman and Hinton 2012, with epsilon outside the root, as PyTorch has it."""

    kind = "rmsprop"
    moments: tuple[str, ...] = ("square",)

    def __init__(self, config: Config) -> None:
        self._decay, self._epsilon = config["rmsprop_decay"], config["rmsprop_epsilon"]

    def step(
        self, flat: Tensor, state: Sequence[Tensor], gradient: Tensor, lr: Tensor
    ) -> list[Tensor]:
        square, steps = state
        square = ops.lerp(square, gradient * gradient, 1 - self._decay)
        return [flat - lr * gradient / (ops.sqrt(square) + self._epsilon), square, steps + 1]


UpdateRule = Adam | RMSProp


def update_rule(config: Config) -> UpdateRule:
    return Adam(config) if config["opt_type"] == "adam" else RMSProp(config)


def saved_state(
    rule: UpdateRule, layout: FlatLayout, state: Sequence[np.ndarray]
) -> dict[str, Any]:
    """By weight name, so that it is the same in every backend."""
    moments = {name: layout.split(flat) for name, flat in zip(rule.moments, state, strict=False)}
    return {**moments, "steps": int(state[-1])}


def restored_state(
    rule: UpdateRule, layout: FlatLayout, saved: Mapping[str, Any] | None = None
) -> list[np.ndarray]:
    """A weight that was frozen then, or did not exist, starts with no moments."""
    saved = saved or {}
    state = [np.zeros(layout.size, np.float32) for _ in rule.moments]
    for moment, flat in zip(rule.moments, state, strict=True):
        for name, part in layout.split(flat).items():
            if name in saved.get(moment, ()) and saved[moment][name].shape == part.shape:
                part[...] = saved[moment][name]
    # The step count is a double: in single precision 1 - 0.999 is wrong in the fifth digit.
    return [*state, np.array(saved.get("steps", 0), np.float64)]
