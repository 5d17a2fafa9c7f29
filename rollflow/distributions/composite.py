"""Which distribution each action space gets, and those made of independent parts."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollflow.core.errors import ConfigError
from rollflow.core.nests import Nest
from rollflow.distributions.base import Distribution
from rollflow.distributions.continuous import DiagGaussian
from rollflow.distributions.discrete import Bernoulli, Categorical
from rollflow.envs.spaces import SpaceLayout
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor


class _Product(Distribution):
    """Independent parts, whose inputs lie side by side."""

    def __init__(self, inputs: Tensor, model: Any, space: Any, parts: Sequence[Space]) -> None:
        super().__init__(inputs, model, space)
        bounds = itertools.accumulate((input_size(part) for part in parts), initial=0)
        self.parts = [
            default_distribution(part)(inputs[:, start:end], model, part)
            for part, (start, end) in zip(parts, itertools.pairwise(bounds), strict=True)
        ]

    def _join(self, actions: list[Tensor]) -> Nest:
        raise NotImplementedError

    def _split(self, actions: Nest) -> list[Tensor]:
        raise NotImplementedError

    def sample(self, rng: np.random.Generator | None = None) -> Nest:
        return self._join([part.sample(rng) for part in self.parts])

    def deterministic_sample(self) -> Nest:
        return self._join([part.deterministic_sample() for part in self.parts])

    def logp(self, actions: Nest) -> Tensor:
        return sum(p.logp(a) for p, a in zip(self.parts, self._split(actions), strict=True))

    def entropy(self) -> Tensor:
        return sum(part.entropy() for part in self.parts)

    def kl(self, other: _Product) -> Tensor:
        return sum(p.kl(q) for p, q in zip(self.parts, other.parts, strict=True))


class MultiCategorical(_Product):
    """The distribution of a MultiDiscrete action. Its inputs are each choice's logits in turn."""

    def __init__(self, inputs: Tensor, model: Any = None, space: Any = None) -> None:
        sizes, starts = (tuple(array.ravel().tolist()) for array in (space.nvec, space.start))
        super().__init__(inputs, model, space, _discrete_spaces(sizes, starts))

    @staticmethod
    def required_model_output_shape(action_space: Any, model_config: Any = None) -> int:
        return int(action_space.nvec.sum())

    def _join(self, actions: list[Tensor]) -> Tensor:
        return ops.reshape(ops.concat([a[:, None] for a in actions]), (-1, *self.space.shape))

    def _split(self, actions: Tensor) -> list[Tensor]:
        flat = ops.reshape(actions, (-1, len(self.parts)))
        return [flat[:, index] for index in range(len(self.parts))]


@functools.cache
def _discrete_spaces(sizes: tuple[int, ...], starts: tuple[int, ...]) -> list[Space]:
    return [spaces.Discrete(n, start=start) for n, start in zip(sizes, starts, strict=True)]


class Nested(_Product):
    """The distribution of a Dict or Tuple action, with one part per leaf."""

    def __init__(self, inputs: Tensor, model: Any = None, *, layout: SpaceLayout) -> None:
        super().__init__(inputs, model, layout.space, layout.leaves)
        self._layout = layout

    def _join(self, actions: list[Tensor]) -> Nest:
        return self._layout.unflatten(actions)

    def _split(self, actions: Nest) -> list[Tensor]:
        return self._layout.flatten(actions)


def default_distribution(leaf: Space) -> type[Distribution]:
    """The distribution class for a space that is no Dict or Tuple."""
    if isinstance(leaf, spaces.Discrete):
        return Categorical
    if isinstance(leaf, spaces.MultiDiscrete):
        return MultiCategorical
    if isinstance(leaf, spaces.MultiBinary):
        return Bernoulli
    if np.dtype(leaf.dtype).kind != "f":
        raise ConfigError(f"The action space {leaf} holds whole numbers. Use a MultiDiscrete.")
    return DiagGaussian


def input_size(leaf: Space) -> int:
    """How many inputs that distribution takes."""
    return default_distribution(leaf).required_model_output_shape(leaf)


def distribution_for(actions: SpaceLayout) -> Callable[..., Distribution]:
    """The `dist_class` of an action space, to be called with `(dist_inputs, model)`."""
    if actions.nested:
        return functools.partial(Nested, layout=actions)
    return functools.partial(default_distribution(actions.space), space=actions.space)
