"""The rules that turn a model's outputs into actions."""

import math
from collections.abc import Callable, Hashable
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from rollflow.batches.sample_batch import SampleBatch
from rollflow.core.arrays import Array, is_tensor
from rollflow.core.errors import ConfigError
from rollflow.core.nests import Nest
from rollflow.core.settings import CountOrZero, Fraction, NonNegative, Section
from rollflow.distributions.composite import distribution_for
from rollflow.models import features
from rollflow.tensors import ops

OWN_NOISE = "noise_like"
"""The method with which a rule draws noise of its own kind. The other kinds are in `ops`."""
_NONE_AT_RANDOM = np.zeros(())

Chosen = tuple[Nest, dict[str, Any]]


class Exploration:
    """The base of the rules that `make_exploration` returns. A subclass defines `choose`.

    A rule lasts for one fragment, so keep anything that must last longer on `self.policy`.
    """

    key: Hashable = None
    """Equal for two rules that choose alike. With None, it works on NumPy's arrays only."""

    def __init__(self, policy: Any) -> None:
        self.policy = policy

    def choose(self, obs: Nest, outputs: Array, rng: Any) -> Chosen:
        """Returns `(actions, columns)` for raw observations and the model's outputs.

        `outputs` is `[rows, num_outputs]`. `rng` is a NumPy generator, or None if the policy is not
        to explore. The actions are raw: they are rescaled for the environment afterwards. `columns`
        is a dictionary of further arrays to store in the batch, and may be empty.
        """
        raise NotImplementedError(f"{type(self).__name__} must define choose.")

    def describe(self, outputs: Array, actions: Nest, values: Any) -> dict[str, Any]:
        """Returns further columns, for a rule that stores `action_dist_inputs`."""
        return {}

    def _distribution(self, outputs: Array) -> Any:
        return self.policy.dist_class(outputs, self.policy.model)


class DistributionExploration(Exploration):
    """Draws from the action distribution, and stores its inputs and log-probabilities."""

    key = "distribution"

    def choose(self, obs: Nest, outputs: Array, rng: Any) -> Chosen:
        distribution = self._distribution(outputs)
        actions = distribution.deterministic_sample() if rng is None else distribution.sample(rng)
        return actions, {SampleBatch.ACTION_DIST_INPUTS: outputs}

    def describe(self, outputs: Array, actions: Nest, values: Any) -> dict[str, Any]:
        return logp_and_values(self._distribution(outputs), actions, values)


def logp_and_values(distribution: Any, actions: Nest, values: Any) -> dict[str, Any]:
    """The columns `action_logp` and, if there are values, `vf_preds`."""
    columns = {SampleBatch.ACTION_LOGP: distribution.logp(actions)}
    return columns if values is None else {**columns, SampleBatch.VF_PREDS: values}


class EpsilonGreedy(Exploration):
    """Takes the `Discrete` action with the best output or, by chance `epsilon`, any legal one.

    `score(obs, outputs)` gives the actions' scores, if those are not the model's outputs.
    """

    key = "epsilon"

    def __init__(
        self, policy: Any, epsilon: float, score: Callable[[Nest, Array], Array] | None = None
    ) -> None:
        super().__init__(policy)
        if not isinstance(space := policy.action_space, spaces.Discrete):
            raise ConfigError(f"EpsilonGreedy needs Discrete actions, not {space}.")
        self.epsilon, self.score = epsilon, score
        self._first, self._is_masked = int(space.start), policy.model_runner.is_masked

    def choose(self, obs: Nest, outputs: Array, rng: Any) -> Chosen:
        scores = self.score(obs, outputs) if self.score else outputs
        on_host = not is_tensor(outputs)
        if self._is_masked and on_host:
            features.check_something_is_legal(scores, self.policy.action_layout)
        chosen = scores.argmax(1)
        if rng is not None:
            noise = self.noise_like(scores, rng) if on_host else rng(OWN_NOISE, scores)
            if noise is not _NONE_AT_RANDOM:
                if self._is_masked:
                    noise = noise * features.is_legal(outputs[:, : scores.shape[1]])
                chosen = ops.where(ops.max_last(noise) > 0, noise.argmax(1), chosen)
        return chosen + self._first if self._first else chosen, {}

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


def _bounded_box(rule: Exploration) -> spaces.Box:
    space = rule.policy.action_scaling.space
    if not (isinstance(space, spaces.Box) and space.is_bounded()):
        raise ConfigError(f"{type(rule).__name__} needs a bounded Box of actions, not {space}.")
    return space


class GaussianNoise(Exploration):
    """Adds normal noise to the likeliest action of a bounded `Box`, and clips it to the bounds.

    `stddev` is a share of half the Box's width.
    """

    def __init__(self, policy: Any, stddev: float = 0.1) -> None:
        super().__init__(policy)
        self.stddev = self.key = stddev
        self._space = _bounded_box(self)

    def choose(self, obs: Nest, outputs: Array, rng: Any) -> Chosen:
        actions = self._distribution(outputs).deterministic_sample()
        if rng is None:
            return actions, {}
        low, high = (ops.constant(actions, bound) for bound in (self._space.low, self._space.high))
        return ops.clip(actions + (high - low) / 2 * self._noise(actions, rng), low, high), {}

    def _noise(self, like: Array, rng: Any) -> Array:
        return self.stddev * ops.normal_like(like, rng)


class OrnsteinUhlenbeckNoise(GaussianNoise):
    """Like `GaussianNoise`, but each step keeps 1 - `theta` of the last step's noise.

    Each of a worker's environments has its own noise, which runs on from one episode into the next.
    """

    def __init__(self, policy: Any, stddev: float = 0.2, theta: float = 0.15) -> None:
        super().__init__(policy, stddev)
        self.theta, self.key = theta, None

    def _noise(self, like: Array, rng: Any) -> Array:
        noise, last = super()._noise(like, rng), self.policy.noise_state
        last = noise[:0] if last is None else last
        noise[: len(last)] += (1 - self.theta) * last[: len(noise)]
        self.policy.noise_state = np.concatenate([noise, last[len(noise) :]])
        return noise


class RandomWarmUp(Exploration):
    """Acts uniformly at random until the run has sampled `steps`, and by the rule `then` after.

    The actions must be a bounded `Box`, or categories.
    """

    def __init__(self, policy: Any, steps: int, then: Exploration) -> None:
        super().__init__(policy)
        self.then, self._is_over = then, policy.global_timestep >= steps
        self.key = None if then.key is None else (self._is_over, then.key)
        kinds = spaces.Discrete | spaces.MultiDiscrete
        has_choices = all(isinstance(leaf, kinds) for leaf in policy.action_layout.leaves)
        self._box = None if has_choices else _bounded_box(self)

    def choose(self, obs: Nest, outputs: Array, rng: Any) -> Chosen:
        actions, columns = self.then.choose(obs, outputs, rng if self._is_over else None)
        self._was_random = not self._is_over and rng is not None
        if not self._was_random:
            return actions, columns
        if self._box is None:
            return self._among_the_legal(outputs).sample(rng), columns
        low, high = (ops.constant(actions, bound) for bound in (self._box.low, self._box.high))
        return low + (high - low) * ops.to_float(ops.uniform_like(actions, rng)), columns

    def _among_the_legal(self, outputs: Array) -> Any:
        layout = self.policy.action_layout
        logits = outputs[:, : sum(features.choice_sizes(layout))]
        return distribution_for(layout)(ops.where(features.is_legal(logits), 0.0, logits))

    def describe(self, outputs: Array, actions: Nest, values: Any) -> dict[str, Any]:
        columns = self.then.describe(outputs, actions, values)
        if self._was_random and (logp := columns.get(SampleBatch.ACTION_LOGP)) is not None:
            if self._box is None:
                columns[SampleBatch.ACTION_LOGP] = self._among_the_legal(outputs).logp(actions)
            else:  # Densities are those of actions from -1 to 1.
                columns[SampleBatch.ACTION_LOGP] = 0 * logp - self._box.low.size * math.log(2)
        return columns

    def noise_like(self, like: Array, rng: Any) -> Array:
        """Draws what the other rule asks for by this name."""
        return getattr(self.then, OWN_NOISE)(like, rng)


class ActionNoiseConfig(Section):
    """The config keys that `action_noise` reads."""

    random_timesteps: CountOrZero = 1000
    """The first sampled steps, in which actions are drawn uniformly."""
    noise_type: Literal["gaussian", "ornstein_uhlenbeck"] = "gaussian"
    """What is added to each action after those."""
    noise_stddev: NonNegative = 0.1
    """The deviation of each step's new noise, as a share of half the actions' range."""
    noise_theta: Fraction = 0.15
    """The share of Ornstein-Uhlenbeck noise that fades in a step."""


def action_noise(policy: Any) -> Exploration:
    """Returns the warm-up and the noise that the keys of `ActionNoiseConfig` describe."""
    config = policy.config
    if config["noise_type"] == "gaussian":
        noise = GaussianNoise(policy, config["noise_stddev"])
    else:
        noise = OrnsteinUhlenbeckNoise(policy, config["noise_stddev"], config["noise_theta"])
    return RandomWarmUp(policy, config["random_timesteps"], noise)
