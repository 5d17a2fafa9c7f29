"""The rules that turn a model's outputs into actions."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from rollflow.batches.sample_batch import SampleBatch
from rollflow.core.arrays import Array, is_tensor
from rollflow.core.nests import Nest
from rollflow.envs.spaces import SpaceLayout
from rollflow.models import features
from rollflow.tensors import ops

OWN_NOISE = "noise_like"
"""The method with which a rule draws noise of its own kind. The other kinds are in `ops`."""
_NONE_AT_RANDOM = np.zeros(())


class Exploration(Protocol):
    def choose(self, obs: Nest, outputs: Array) -> tuple[Nest, dict[str, Any]]:
        """The actions for raw observations and the model's outputs, and columns to store."""

    def describe(self, outputs: Array, actions: Nest, values: Any) -> dict[str, Any]:
        """The remaining columns. The rows may be those of many steps."""


@dataclasses.dataclass
class DistributionExploration:
    """Draws from the action distribution with `rng`. Without one it takes the likeliest action."""

    dist_class: Callable[..., Any]
    model: Any
    rng: Any

    def choose(self, obs: Nest, outputs: Array) -> tuple[Nest, dict[str, Any]]:
        distribution, rng = self.dist_class(outputs, self.model), self.rng
        actions = distribution.deterministic_sample() if rng is None else distribution.sample(rng)
        return actions, {SampleBatch.ACTION_DIST_INPUTS: outputs}

    def describe(self, outputs: Array, actions: Nest, values: Any) -> dict[str, Any]:
        return logp_and_values(self.dist_class(outputs, self.model), actions, values)


def logp_and_values(distribution: Any, actions: Nest, values: Any) -> dict[str, Any]:
    """The columns `action_logp` and, if there are values, `vf_preds`."""
    columns = {SampleBatch.ACTION_LOGP: distribution.logp(actions)}
    return columns if values is None else {**columns, SampleBatch.VF_PREDS: values}


@dataclasses.dataclass
class EpsilonGreedy:
    """Takes the best-scoring action or, with an `rng` and by chance `epsilon`, any legal one."""

    epsilon: float
    rng: Any
    actions: SpaceLayout
    first_action: int
    is_masked: bool
    score: Callable[[Nest, np.ndarray], np.ndarray] | None = None
    """(raw observations, the model's outputs) → scores, if those are not the outputs."""

    def choose(self, obs: Nest, outputs: Array) -> tuple[Nest, dict[str, Any]]:
        scores, on_host = (
            self.score(obs, outputs) if self.score else outputs,
            not is_tensor(outputs),
        )
        if self.is_masked and on_host:
            features.check_something_is_legal(scores, self.actions)
        chosen = scores.argmax(1)
        if (rng := self.rng) is not None:
            noise = self.noise_like(outputs, rng) if on_host else rng(OWN_NOISE, outputs)
            if noise is not _NONE_AT_RANDOM:
                legal = noise * features.is_legal(outputs) if self.is_masked else noise
                chosen = ops.where(noise[:, 0] > 0, legal.argmax(1), chosen)
        return chosen + self.first_action if self.first_action else chosen, {}

    def noise_like(self, like: Array, rng: Any) -> Array:
        """Random scores from 1 to 2 for the rows that act at random, and 0 for the others."""
        if is_tensor(like):
            at_random = ops.uniform_like(like[..., :1], rng) < self.epsilon
            return at_random * (1 + ops.uniform_like(like, rng))
        rows = (rng.random(len(like)) < self.epsilon).nonzero()[0] if self.epsilon else ()
        if not len(rows):
            return _NONE_AT_RANDOM
        noise = np.zeros(like.shape)
        noise[rows] = 1 + rng.random((len(rows), like.shape[1]))
        return noise

    def describe(self, outputs: Array, actions: Nest, values: Any) -> dict[str, Any]:
        return {}
