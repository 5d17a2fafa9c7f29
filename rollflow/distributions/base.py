"""The base classes of action distributions."""

from __future__ import annotations

from typing import Any

import numpy as np

from rollflow.core.nests import Nest
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor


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


class ArrayDistribution(Distribution):
    """A distribution that works on flat rows, for actions that may have any shape."""

    def _as_action(self, flat: Tensor) -> Tensor:
        return flat if self.space is None else ops.reshape(flat, (-1, *self.space.shape))

    def _as_flat(self, actions: Tensor) -> Tensor:
        return ops.to_float(ops.reshape(actions, (self.inputs.shape[0], -1)))
