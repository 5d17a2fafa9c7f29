"""What the curiosity models share: standardised inputs, a learner, and the scale of the bonus."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from rollflow.batches import SampleBatch, discounted_sums
from rollflow.core.nests import Nest
from rollflow.core.settings import Count, NonNegative, Section, Sections, Size
from rollflow.distributions.catalog import distribution_for
from rollflow.envs.spaces import SpaceLayout
from rollflow.learning.hyper import pure
from rollflow.learning.minibatches import Minibatch
from rollflow.learning.statistics import LossAndStatistics
from rollflow.models import features
from rollflow.models.layers import Encoding, SideNetwork, Weights, vector_network
from rollflow.models.normalizers import Moments
from rollflow.policies.gradient_policy import GradientPolicy
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor

INPUTS, NEXT_INPUTS, ACTION_VECTORS = "inputs", "next_inputs", "action_vectors"
_LARGEST_INPUT = 5.0
_ROWS_AT_A_TIME = 512


class CuriosityConfig(Section):
    dual: bool = False
    """PPO: a twin of the policy learns from the bonus and does the exploring."""
    scale: NonNegative = 1.0
    """What the bonus is multiplied by."""
    normalize: bool = True
    """First divides it by the running standard deviation of its return."""
    lr: NonNegative = 3e-3
    """The learning rate of the model that gives it."""
    num_sgd_iter: Size = 1
    """That model's epochs over each batch, after the bonus has been taken."""
    sgd_minibatch_size: Count = 256
    """Its rows per gradient step."""
    feature_size: Size = 32
    """How many numbers an observation is encoded as."""
    hidden_size: Size = 64
    """The width of its hidden layers."""


def mean_square(errors: Tensor) -> Tensor:
    return ops.sum_last(errors * errors) / errors.shape[-1]


def prediction_size(layout: SpaceLayout) -> int:
    return sum(map(features.vector_size, layout.leaves))


def prediction_loss(layout: SpaceLayout, outputs: Tensor, values: Sequence[Tensor]) -> Tensor:
    """For each row: the cross-entropy of categories and bits, plus the mean square of the rest."""
    losses, start = [], 0
    for leaf, value in zip(layout.leaves, values, strict=True):
        own = outputs[:, start : (start := start + features.vector_size(leaf))]
        if isinstance(leaf, spaces.Box):
            losses.append(mean_square(own - ops.reshape(ops.to_float(value), own.shape)))
        else:
            losses.append(-distribution_for(SpaceLayout(leaf))(own).logp(value))
    return sum(losses)


class _NoNetwork:
    state_shapes = ()

    def __init__(self, has_images: bool) -> None:
        self.has_images = has_images


class CuriosityModel(GradientPolicy):
    """It never acts. It is a policy for the learner's sake, and so compiles, is saved, and runs in
    either framework. Subclasses give `networks`, `terms` and `bonus`.
    """

    own_sections: ClassVar[Sections] = ()

    def networks(self) -> list[Any]:
        """Makes whatever has weights to train."""
        raise NotImplementedError

    def terms(self, weights: Weights, batch: Any) -> LossAndStatistics:
        raise NotImplementedError

    def bonus(self, weights: Weights, batch: Any) -> Tensor:
        raise NotImplementedError

    def encoder(self, name: str) -> SideNetwork:
        width = self.config["hidden_size"]
        settings = {**self.config["model"], "fcnet_hiddens": [width], "fcnet_activation": "relu"}
        return SideNetwork(name, self.observation_layout, self.config["feature_size"], settings)

    def dense(self, name: str, inputs: int, outputs: int) -> SideNetwork:
        return vector_network(name, inputs, outputs, [self.config["hidden_size"]])

    def _is_known_to_be_small(self) -> bool:
        return not self.config["model"]["conv_filters"]

    def make_model(self) -> Any:
        self._encoding = Encoding(self.observation_layout, self.config["model"])
        self._moments: list[Moments] = []
        self._of_returns = Moments.none(())
        self._running_return = 0.0
        weights = {
            n: w for one in self.networks() for n, w in one.initial_weights(self.rng).items()
        }
        return self.backend.DefaultModel(_NoNetwork(any(self._encoding.is_image)), weights)

    def _check_model(self) -> None:
        """It has no outputs."""

    @pure
    def loss(self, model: Any, dist_class: Any, batch: Mapping[str, Any], /) -> LossAndStatistics:
        return self.terms(self.tensors(), batch)

    def observe(self, batch: SampleBatch) -> SampleBatch:
        """Moves the inputs' moments, and gives the columns that bonus and loss both read."""
        before, after = (self._encoding(batch[n]) for n in (SampleBatch.OBS, SampleBatch.NEXT_OBS))
        known = self._moments or [Moments.none(leaf.shape[1:]) for leaf in after]
        self._moments = [m.merged(Moments.of(leaf)) for m, leaf in zip(known, after, strict=True)]
        actions = self.action_layout.unflatten(
            self.action_layout.clipped(self.action_layout.flatten(batch[SampleBatch.ACTIONS]))
        )
        columns = {
            INPUTS: self._standardized(before),
            NEXT_INPUTS: self._standardized(after),
            SampleBatch.ACTIONS: actions,
            ACTION_VECTORS: features.flat_observations(self.action_layout, actions),
            SampleBatch.DONES: batch[SampleBatch.DONES],
        }
        return SampleBatch(columns)

    def _standardized(self, encoded: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        pairs = zip(encoded, self._moments, strict=True)
        scaled = ((x - np.float32(m.mean)) * np.float32(m.inverse_std()) for x, m in pairs)
        return tuple(x.clip(-_LARGEST_INPUT, _LARGEST_INPUT) for x in scaled)

    def bonuses(self, observed: SampleBatch) -> np.ndarray:
        def for_rows(weights: Weights, columns: Mapping[str, Nest], rows: Tensor) -> Tensor:
            return self.bonus(weights, Minibatch(frozenset(columns), columns.__getitem__, rows))

        def for_all(weights: Weights, columns: Mapping[str, Nest], rows: Tensor) -> Tensor:
            pieces = (
                rows[at : at + _ROWS_AT_A_TIME] for at in range(0, observed.count, _ROWS_AT_A_TIME)
            )
            return ops.concat([for_rows(weights, columns, piece) for piece in pieces])

        bonus = self.run_parts(for_all, dict(observed), np.arange(observed.count))
        if self.config["normalize"]:
            bonus = bonus / self._spread_of_returns(bonus)
        return (self.config["scale"] * bonus).astype(np.float32)

    def _spread_of_returns(self, bonus: np.ndarray) -> float:
        """The return runs on from each episode and batch into the next, as the bonus does."""
        backwards = np.append(bonus[::-1], self._running_return)
        returns = discounted_sums(backwards, np.full(len(backwards), self.config["gamma"]))[:-1]
        self._running_return = float(returns[0])
        self._of_returns = self._of_returns.merged(Moments.of(returns))
        return math.sqrt(self._of_returns.var) or 1.0

    def get_state(self) -> dict[str, Any]:
        moments = [list(one) for one in (self._of_returns, *self._moments)]
        return {**super().get_state(), "moments": moments, "running_return": self._running_return}

    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state(state)
        self._of_returns, *self._moments = (Moments(*fields) for fields in state["moments"])
        self._running_return = state["running_return"]
