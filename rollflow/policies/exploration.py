"""The rules that turn a model's outputs into actions."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from rollflow.batches.sample_batch import SampleBatch
from rollflow.core.nests import Nest, leaves
from rollflow.envs.spaces import ACTION_MASK, SpaceLayout
from rollflow.models import features


class Exploration(Protocol):
    def choose(self, obs: Nest, outputs: np.ndarray) -> tuple[Nest, dict[str, Any]]:
        """The actions for raw observations and the model's outputs, and columns to store."""

    def describe(self, outputs: np.ndarray, actions: Nest, values: Any) -> dict[str, Any]:
        """The remaining columns. The rows may be those of many steps."""


class DistributionExploration:
    """Draws from the action distribution with `rng`. Without one it takes the likeliest action."""

    def __init__(
        self, dist_class: Callable[..., Any], model: Any, rng: np.random.Generator | None
    ) -> None:
        self._dist_class, self._model, self._rng = dist_class, model, rng

    def choose(self, obs: Nest, outputs: np.ndarray) -> tuple[Nest, dict[str, Any]]:
        distribution, rng = self._dist_class(outputs, self._model), self._rng
        actions = distribution.deterministic_sample() if rng is None else distribution.sample(rng)
        return actions, {SampleBatch.ACTION_DIST_INPUTS: outputs}

    def describe(self, outputs: np.ndarray, actions: Nest, values: Any) -> dict[str, Any]:
        return logp_and_values(self._dist_class(outputs, self._model), actions, values)


def logp_and_values(distribution: Any, actions: Nest, values: Any) -> dict[str, Any]:
    """The columns `action_logp` and, if there are values, `vf_preds`."""
    columns = {SampleBatch.ACTION_LOGP: distribution.logp(actions)}
    return columns if values is None else {**columns, SampleBatch.VF_PREDS: values}


@dataclasses.dataclass
class EpsilonGreedy:
    """Takes the action with the best score, or with probability `epsilon` a random legal one."""

    epsilon: float
    rng: np.random.Generator
    actions: SpaceLayout
    first_action: int
    is_masked: bool
    score: Callable[[Nest, np.ndarray], np.ndarray] | None = None
    """(raw observations, the model's outputs) → scores, if those are not the outputs."""

    def choose(self, obs: Nest, outputs: np.ndarray) -> tuple[Nest, dict[str, Any]]:
        scores = self.score(obs, outputs) if self.score else outputs
        if self.is_masked:
            features.check_something_is_legal(scores, self.actions)
        chosen, rng = scores.argmax(1), self.rng
        if self.epsilon and len(at_random := (rng.random(len(chosen)) < self.epsilon).nonzero()[0]):
            draws = 1 + rng.random((len(at_random), scores.shape[1]))
            if self.is_masked:
                mask = leaves(obs[ACTION_MASK])[0]
                draws *= np.reshape(mask, scores.shape)[at_random] > 0
            chosen[at_random] = draws.argmax(1)
        return chosen + self.first_action if self.first_action else chosen, {}

    def describe(self, outputs: np.ndarray, actions: Nest, values: Any) -> dict[str, Any]:
        return {}
