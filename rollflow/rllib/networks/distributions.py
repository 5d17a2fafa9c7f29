"""RLlib 1.x's action distributions. Each works in either framework."""

import math
from typing import Any

from rollflow.core.nests import Nest, leaves
from rollflow.distributions import composite, continuous, discrete
from rollflow.distributions.base import Distribution
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor


class ActionDistribution(Distribution):
    """The base of a user's distribution. It takes a model's outputs, and the model."""

    last_sample: Any = None

    def __init__(self, inputs: Tensor, model: Any = None) -> None:
        super().__init__(inputs, model)

    def sampled_action_logp(self) -> Tensor:
        """Returns the log-probability of `last_sample`."""
        return self.logp(self.last_sample)

    def multi_kl(self, other: Any) -> Tensor:
        """Returns `kl`."""
        return self.kl(other)

    def multi_entropy(self) -> Tensor:
        """Returns `entropy`."""
        return self.entropy()


class TorchDistributionWrapper(ActionDistribution):
    """The base of a user's distribution that keeps one of `torch.distributions` as `dist`."""

    dist: Any

    def sample(self, rng: Any = None) -> Tensor:
        self.last_sample = self.dist.sample()
        return self.last_sample

    def logp(self, actions: Tensor) -> Tensor:
        return self.dist.log_prob(actions)

    def entropy(self) -> Tensor:
        return self.dist.entropy()

    def kl(self, other: Any) -> Tensor:
        import torch

        return torch.distributions.kl_divergence(self.dist, other.dist)


class TFActionDistribution(ActionDistribution):
    """The base of a user's distribution that draws in `_build_sample_op`."""

    _build_sample_op: Any

    def sample(self, rng: Any = None) -> Tensor:
        self.last_sample = self._build_sample_op()
        return self.last_sample


class _Stock(ActionDistribution):
    def sample(self, rng: Any = None) -> Nest:
        self.last_sample = super().sample(rng)
        return self.last_sample

    def deterministic_sample(self) -> Nest:
        self.last_sample = super().deterministic_sample()
        return self.last_sample


class Categorical(_Stock, discrete.Categorical):
    """A choice by logits, which are divided by `temperature`."""

    def __init__(self, inputs: Tensor, model: Any = None, temperature: float = 1.0) -> None:
        super().__init__(inputs if temperature == 1 else inputs / temperature, model)


class DiagGaussian(_Stock, continuous.DiagGaussian):
    """A Gaussian whose inputs are the means and then the log standard deviations."""


class Deterministic(_Stock):
    """Always gives its inputs."""

    def sample(self, rng: Any = None) -> Tensor:
        return self.inputs

    def deterministic_sample(self) -> Tensor:
        return self.inputs

    def logp(self, actions: Tensor) -> Tensor:
        return 0 * self.inputs[:, 0]

    @staticmethod
    def required_model_output_shape(action_space: Any, model_config: Any = None) -> int:
        return math.prod(action_space.shape)


class MultiCategorical(_Stock, composite.MultiCategorical):
    """Several choices, with `input_lens` logits each."""

    def __init__(
        self, inputs: Tensor, model: Any, input_lens: Any, action_space: Any = None
    ) -> None:
        from gymnasium.spaces import MultiDiscrete

        composite.MultiCategorical.__init__(self, inputs, model, MultiDiscrete(input_lens))


def with_flat_actions(kind: Any) -> type:
    """Returns a subclass whose `logp` is given nested actions as one row each, as RLlib does."""

    def logp(self: Any, actions: Nest) -> Tensor:
        parts = (ops.reshape(ops.to_float(x), (x.shape[0], -1)) for x in leaves(actions))
        return kind.logp(self, ops.concat(list(parts)))

    return type(kind.__name__, (kind,), {"logp": logp})
