"""Learned forward models: from a state and a one-hot action to the next state, as flat floats."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rollflow.core.errors import ConfigError
from rollflow.losses.values import huber
from rollflow.models.layers import Weights, initial_weights, layer, vector_network
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor

FORWARD = "dynamics"
CLASS_WEIGHTS = "class_weights"
_MOST_CLASSES = 32
_CHANNELS = 32
# A cell's own class starts out this much likelier, so that only changes have to be learned.
_INERTIA = 3.0


class VectorDynamics:
    """Predicts the change in a vector."""

    def __init__(self, space: spaces.Box, actions: int, hiddens: Sequence[int]) -> None:
        self.size = math.prod(space.shape)
        self._change = vector_network(FORWARD, self.size + actions, self.size, hiddens)

    def initial_weights(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        weights = self._change.initial_weights(rng)
        weights[f"{FORWARD}.head.weight"] *= 0.01
        return weights

    def encoded(self, obs: Tensor) -> Tensor:
        return ops.reshape(ops.to_float(obs), (-1, self.size))

    def predict(self, weights: Weights, states: Tensor, actions: Tensor) -> Tensor:
        return states + self._change(weights, ops.concat([states, actions]))

    def predictions_and_losses(
        self, weights: Weights, states: Tensor, actions: Tensor, after: Tensor, batch: Any
    ) -> tuple[Tensor, Tensor]:
        predicted = self.predict(weights, states, actions)
        return predicted, ops.sum_last(huber(predicted - after)) / self.size

    def columns(self, next_obs: np.ndarray) -> dict[str, np.ndarray]:
        return {}


class GridDynamics:
    """Predicts each cell's class from the 3 by 3 cells around it, with the same weights for all."""

    def __init__(self, shape: Sequence[int], lowest: int, classes: int, actions: int) -> None:
        self._shape, self._lowest, self._classes = tuple(shape), lowest, classes
        self.size = math.prod(shape) * classes
        self._patch = layer(f"{FORWARD}.patch", (_CHANNELS, classes, 3, 3))
        self._action = layer(f"{FORWARD}.action", (_CHANNELS, actions))
        self._head = layer(f"{FORWARD}.head", (classes, _CHANNELS), gain=0.01)

    def initial_weights(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return initial_weights([self._patch, self._action, self._head], rng)

    def encoded(self, obs: Tensor) -> Tensor:
        one_hot = ops.one_hot(ops.to_int(obs) - self._lowest, self._classes)
        return ops.reshape(one_hot, (-1, self.size))

    def _log_probs(self, weights: Weights, states: Tensor, actions: Tensor) -> Tensor:
        cells = ops.reshape(states, (-1, *self._shape, self._classes))
        patches = self._patch(weights, ops.pad2d(ops.transpose(cells, (0, 3, 1, 2)), 1))
        moved = ops.transpose(patches, (0, 2, 3, 1)) + self._action(weights, actions)[:, None, None]
        changes = self._head(weights, ops.reshape(ops.relu(moved), (-1, _CHANNELS)))
        logits = changes + _INERTIA * ops.reshape(states, (-1, self._classes))
        return ops.reshape(ops.log_softmax(logits), (-1, self.size))

    def predict(self, weights: Weights, states: Tensor, actions: Tensor) -> Tensor:
        return ops.exp(self._log_probs(weights, states, actions))

    def predictions_and_losses(
        self, weights: Weights, states: Tensor, actions: Tensor, after: Tensor, batch: Any
    ) -> tuple[Tensor, Tensor]:
        log_probs, cells = self._log_probs(weights, states, actions), math.prod(self._shape)
        by_class = ops.reshape(after * log_probs, (-1, cells, self._classes))
        weighted = ops.reshape(by_class * batch[CLASS_WEIGHTS][:, None], (-1, self.size))
        return ops.exp(log_probs), -ops.sum_last(weighted) / cells

    def columns(self, next_obs: np.ndarray) -> dict[str, np.ndarray]:
        """Rare classes weigh more. They are counted before the batch is shared among towers."""
        counts = np.bincount(next_obs.ravel().astype(int) - self._lowest, minlength=self._classes)
        weights = np.maximum(1, np.log(0.05 * counts.sum() / np.maximum(counts, 1)))
        return {CLASS_WEIGHTS: np.tile(weights, (len(next_obs), 1))}


def dynamics_for(
    leaves: Sequence[Any], actions: int, hiddens: Sequence[int]
) -> VectorDynamics | GridDynamics:
    """Returns the forward model that suits these observation spaces, or refuses them."""
    space: Any = leaves[0]
    if len(leaves) == 1 and isinstance(space, spaces.Box) and np.dtype(space.dtype).kind == "f":
        return VectorDynamics(space, actions, hiddens)
    if len(leaves) == 1 and len(space.shape) == 2:
        low, high = getattr(space, "low", 0), getattr(space, "high", 1)
        if isinstance(space, spaces.MultiDiscrete):
            low, high = space.start, space.start + space.nvec - 1
        lowest = int(np.min(low))
        if (classes := int(np.max(high)) - lowest + 1) <= _MOST_CLASSES:
            return GridDynamics(space.shape, lowest, classes, actions)
    raise ConfigError(
        "A forward model predicts a Box of floats, or a two-dimensional grid of up to "
        f"{_MOST_CLASSES} classes, not {', '.join(map(str, leaves))}. Use DQN for those."
    )
