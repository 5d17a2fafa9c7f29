"""What the curiosity models share: standardised inputs, a learner, and the scale of the bonus."""

import math
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from rollflow.backends.backend import load_backend
from rollflow.batches import SampleBatch, discounted_sums
from rollflow.core.nests import Nest
from rollflow.core.seeding import derive_seed
from rollflow.core.settings import Config, Count, NonNegative, Section, Sections, Size
from rollflow.distributions.composite import distribution_for
from rollflow.envs.spaces import SpaceLayout
from rollflow.learning.learner import Learner
from rollflow.learning.minibatches import Minibatch, minibatch_rows
from rollflow.learning.placement import Placement
from rollflow.learning.statistics import LEARNER_STATS_KEY, LossAndStatistics
from rollflow.models import features
from rollflow.models.layers import Encoding, SideNetwork, Weights, vector_network
from rollflow.models.network import resolve_model_config
from rollflow.models.normalizers import Moments, Normalizers
from rollflow.policies.config import PolicyConfig
from rollflow.policies.model_runner import ModelRunner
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


class CuriosityModel:
    """A model whose errors are a bonus. Subclasses give `networks`, `terms` and `bonus`.

    It has a `Learner`, and so compiles and runs in either framework as a policy does.
    """

    own_sections: ClassVar[Sections] = ()

    def __init__(self, observations: SpaceLayout, actions: SpaceLayout, config: Config) -> None:
        self.observation_layout, self.action_layout = observations, actions
        self.config = config = {**config, **PolicyConfig.read(config)}
        config["model"] = resolve_model_config(config["model"], observations)
        self._encoding = Encoding(observations, config["model"])
        self._moments: list[Moments] = []
        self._of_returns = Moments.none(())
        self._running_return = 0.0
        seed, placement = config["seed"], Placement.for_policy(config)
        self.rng = np.random.default_rng(derive_seed(seed, "actions", 0))
        self._shuffling = np.random.default_rng(derive_seed(seed, "minibatches", 0))

        self._backend = backend = load_backend(config["framework"])
        backend.start(config, not config["model"]["conv_filters"])
        backend.seed_generator(derive_seed(seed, "backend", 0))
        self.hyper = backend.make_hyper(placement)
        self.hyper["lr"] = config["lr"]
        normalizers = Normalizers(observations, config)
        self.runner = ModelRunner(
            self._make_model, backend, observations, actions, normalizers, config, placement
        )
        self.add_parts(np.random.default_rng(derive_seed(seed, "parts")))
        updater = backend.make_updater(
            self.runner.model, self._objective, None, self.hyper, config, None, ()
        )
        name = type(self).__name__
        self.learner = Learner(updater, name, config, self.hyper.current, normalizers.normalize)
        self.runner.note_placement(placement)

    def networks(self) -> list[Any]:
        """Makes the networks whose weights are trained."""
        raise NotImplementedError

    def terms(self, weights: Weights, batch: Any) -> LossAndStatistics:
        """Returns the loss on a minibatch, and its statistics."""
        raise NotImplementedError

    def bonus(self, weights: Weights, batch: Any) -> Tensor:
        """Returns the raw bonus of each row of a minibatch."""
        raise NotImplementedError

    def encoder(self, name: str) -> SideNetwork:
        width = self.config["hidden_size"]
        settings = {**self.config["model"], "fcnet_hiddens": [width], "fcnet_activation": "relu"}
        return SideNetwork(name, self.observation_layout, self.config["feature_size"], settings)

    def dense(self, name: str, inputs: int, outputs: int) -> SideNetwork:
        return vector_network(name, inputs, outputs, [self.config["hidden_size"]])

    def add_parts(self, rng: np.random.Generator) -> None:
        """Adds any weights that are not trained."""

    def _make_model(self) -> Any:
        """A holder of the networks' weights, which is never called."""
        rng = np.random.default_rng(derive_seed(self.config["seed"], "actions", 0))
        weights = {n: w for one in self.networks() for n, w in one.initial_weights(rng).items()}
        network = SimpleNamespace(has_images=any(self._encoding.is_image), state_shapes=())
        return self._backend.DefaultModel(network, weights)

    def _objective(self, batch: Any) -> LossAndStatistics:
        loss, statistics = self.terms(self.runner.tensors(), batch)
        return loss, {"total_loss": loss, **statistics}

    def train(self, observed: SampleBatch) -> dict[str, Any]:
        """Runs the epochs on what `observe` returned, and returns the statistics."""
        size, epochs = self.config["sgd_minibatch_size"], self.config["num_sgd_iter"]
        self.learner.load(observed, 0)
        rows = minibatch_rows(observed.count, size, epochs, self._shuffling)
        return self.learner.train(list(rows), 0)[LEARNER_STATS_KEY]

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
        """Returns the scaled bonus of each row that `observe` returned."""

        def for_rows(weights: Weights, columns: Mapping[str, Nest], rows: Tensor) -> Tensor:
            return self.bonus(weights, Minibatch(frozenset(columns), columns.__getitem__, rows))

        def for_all(weights: Weights, columns: Mapping[str, Nest], rows: Tensor) -> Tensor:
            pieces = (
                rows[at : at + _ROWS_AT_A_TIME] for at in range(0, observed.count, _ROWS_AT_A_TIME)
            )
            return ops.concat([for_rows(weights, columns, piece) for piece in pieces])

        bonus = self.runner.with_tensors(for_all, dict(observed), np.arange(observed.count))
        if self.config["normalize"]:
            bonus = bonus / self._spread_of_returns(bonus)
        return (self.config["scale"] * bonus).astype(np.float32)

    def _spread_of_returns(self, bonus: np.ndarray) -> float:
        """Updates and returns the standard deviation of the bonus's return, across episodes."""
        backwards = np.append(bonus[::-1], self._running_return)
        returns = discounted_sums(backwards, np.full(len(backwards), self.config["gamma"]))[:-1]
        self._running_return = float(returns[0])
        self._of_returns = self._of_returns.merged(Moments.of(returns))
        return math.sqrt(self._of_returns.var) or 1.0

    def get_state(self) -> dict[str, Any]:
        return {
            "weights": self.runner.get_weights(),
            "learner": self.learner.get_state(),
            "generators": [rng.bit_generator.state for rng in (self.rng, self._shuffling)],
            "moments": [list(one) for one in (self._of_returns, *self._moments)],
            "running_return": self._running_return,
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.runner.set_weights(state["weights"])
        self.learner.set_state(state["learner"])
        self.rng.bit_generator.state, self._shuffling.bit_generator.state = state["generators"]
        self._of_returns, *self._moments = (Moments(*fields) for fields in state["moments"])
        self._running_return = state["running_return"]
