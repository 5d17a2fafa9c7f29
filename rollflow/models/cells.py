"""Recurrent cells as functions of named weights. Inputs are [sequences, steps, width]."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from rollflow.models.layers import Weights, initial_weights, layer
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor


class Memory(Protocol):
    width: int
    state_shapes: list[tuple[int, ...]]
    """The shapes of one sequence's state, which starts as zeros."""

    def initial_weights(self, rng: np.random.Generator) -> dict[str, np.ndarray]: ...

    def __call__(
        self, weights: Weights, x: Tensor, state: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """The output of each step, and the state after the last."""


class _Cell:
    gates: int
    states: int

    def __init__(self, name: str, inputs: int, width: int) -> None:
        self.width = width
        self.state_shapes: list[tuple[int, ...]] = [(width,)] * self.states
        self._input = layer(f"{name}.input", (self.gates * width, inputs), gain=self.gates**0.5)
        self._hidden = layer(f"{name}.hidden", (self.gates * width, width), gain=self.gates**0.5)

    def initial_weights(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        weights = initial_weights([self._input, self._hidden], rng)
        # The second gate is the one that keeps the state. It starts mostly open.
        weights[self._hidden.bias][self.width : 2 * self.width] = 1
        return weights

    def __call__(
        self, weights: Weights, x: Tensor, state: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        outputs, state = [], list(state)
        for from_input in ops.unstack(self._input.on_last_axis(weights, x), 1):
            state = self._step(from_input, self._hidden(weights, state[0]), state)
            outputs.append(state[0])
        return ops.stack(outputs, 1), state

    def _step(self, from_input: Tensor, from_hidden: Tensor, state: list[Tensor]) -> list[Tensor]:
        raise NotImplementedError


class LSTM(_Cell):
    """The LSTM of Hochreiter and Schmidhuber 1997, with its gates in PyTorch's order."""

    gates, states = 4, 2

    def _step(self, from_input: Tensor, from_hidden: Tensor, state: list[Tensor]) -> list[Tensor]:
        input_gate, forget, new, output = ops.split(from_input + from_hidden, 4)
        cell = ops.sigmoid(forget) * state[1] + ops.sigmoid(input_gate) * ops.tanh(new)
        return [ops.sigmoid(output) * ops.tanh(cell), cell]


class GRU(_Cell):
    """The GRU of Cho et al. 2014, in PyTorch's form."""

    gates, states = 3, 1

    def _step(self, from_input: Tensor, from_hidden: Tensor, state: list[Tensor]) -> list[Tensor]:
        x, h = ops.split(from_input, 3), ops.split(from_hidden, 3)
        new = ops.tanh(x[2] + ops.sigmoid(x[0] + h[0]) * h[2])
        return [new + ops.sigmoid(x[1] + h[1]) * (state[0] - new)]
