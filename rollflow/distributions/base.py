"""The base classes of action distributions."""

from __future__ import annotations

from typing import Any

import numpy as np

from rollflow.core.nests import Nest
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor


class Distribution:
    """The base class of action distributions.

    `inputs` are a model's outputs, `[rows, inputs]`, and `model` is the model that gave them.
    `logp`, `entropy` and `kl` return `[rows]`. Actions have the space's structure, with a first
    axis for the rows.

    A subclass defines `required_model_output_shape`, `sample` and `logp`. PPO also calls `entropy`
    and `kl`, and evaluation calls `deterministic_sample`. Give the class as
    `model.custom_action_dist` or, if it is written with `ops`, as a policy's `distribution`.
    """

    space: Any = None
    """The action space, as the model sees it."""

    def __init__(self, inputs: Tensor, model: Any = None, space: Any = None) -> None:
        self.inputs = inputs
        self.model = model
        if space is not None:
            self.space = space

    @staticmethod
    def required_model_output_shape(action_space: Any, model_config: Any = None) -> int:
        """Returns how many inputs the distribution needs per row for this space."""
        raise NotImplementedError

    def sample(self, rng: np.random.Generator | None = None) -> Nest:
        """Draws an action for each row: with `rng` in NumPy, or with the backend's generator."""
        raise NotImplementedError

    def deterministic_sample(self) -> Nest:
        """Returns the most likely action of each row."""
        raise NotImplementedError

    def logp(self, actions: Nest) -> Tensor:
        """Returns the log-probability of each row's action."""
        raise NotImplementedError

    def entropy(self) -> Tensor:
        """Returns the entropy of each row."""
        raise NotImplementedError

    def kl(self, other: Any) -> Tensor:
        """Returns KL(self ‖ other) for each row."""
        raise NotImplementedError


class ArrayDistribution(Distribution):
    """A distribution that works on flat rows, for actions that may have any shape."""

    def _as_action(self, flat: Tensor) -> Tensor:
        return flat if self.space is None else ops.reshape(flat, (-1, *self.space.shape))

    def _as_flat(self, actions: Tensor) -> Tensor:
        return ops.to_float(ops.reshape(actions, (self.inputs.shape[0], -1)))
