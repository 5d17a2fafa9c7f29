"""Running moments of observations and returns.

They belong to the policy and travel with its weights. Sampling only gathers new moments; they are
merged after learning, so that a batch is learned from as the policy saw it.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rollflow.core.errors import ConfigError
from rollflow.core.nests import Nest
from rollflow.core.settings import Config
from rollflow.envs.spaces import ACTION_MASK, SpaceLayout
from rollflow.models.features import image_shape
from rollflow.tensors import ops

PREFIX = "normalizer."
_RETURNS = "returns"
_SMALLEST_VARIANCE = 1e-6
_LARGEST_OBSERVATION = 10.0


class Moments(NamedTuple):
    """The count, mean and variance of a sample."""

    rows: np.ndarray
    mean: np.ndarray
    var: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "Moments":
        mean, var = values.mean(0, np.float64), values.var(0, np.float64)
        return cls(np.array(float(len(values))), np.asarray(mean), np.asarray(var))

    @classmethod
    def none(cls, shape: tuple[int, ...]) -> "Moments":
        return cls(np.zeros(()), np.zeros(shape), np.ones(shape))

    def merged(self, other: "Moments") -> "Moments":
        """The moments of both samples together (Chan et al. 1979)."""
        rows = self.rows + other.rows
        share = other.rows / max(float(rows), 1)
        delta = other.mean - self.mean
        var = (1 - share) * self.var + share * other.var + share * (1 - share) * delta**2
        return Moments(np.asarray(rows), np.asarray(self.mean + share * delta), np.asarray(var))

    def inverse_std(self) -> np.ndarray:
        return 1 / np.sqrt(np.maximum(self.var, _SMALLEST_VARIANCE))


class Normalizers:
    """A policy's observation filter and reward scale, with the moments that await merging."""

    def __init__(self, observations: SpaceLayout, config: Config) -> None:
        self._layout = observations
        self._filtered: dict[str, int] = {}
        self.moments: dict[str, Moments] = {}
        self._pending: dict[str, Moments] = {}
        if config["observation_filter"] == "MeanStdFilter":
            for index, leaf in enumerate(observations.leaves):
                is_pixels = leaf.dtype == np.uint8 and image_shape(leaf)
                is_mask = observations.paths[index][:1] == (ACTION_MASK,)
                if isinstance(leaf, spaces.Box) and not is_pixels and not is_mask:
                    self._filtered[observations.names[index]] = index
                    self.moments[observations.names[index]] = Moments.none(leaf.shape)
            if not self._filtered:
                raise ConfigError(
                    f"'observation_filter' has nothing to work on in {observations.space}: "
                    "pixels are scaled and categories are one-hot already. Use 'NoFilter'."
                )
        if config["normalize_rewards"]:
            self.moments[_RETURNS] = Moments.none(())
        self._refresh()

    @property
    def scales_rewards(self) -> bool:
        return _RETURNS in self.moments

    def _refresh(self) -> None:
        self._affine = [
            (index, self.moments[name].mean, self.moments[name].inverse_std())
            for name, index in self._filtered.items()
        ]

    def normalize(self, obs: Nest, as_tensor: Callable[[np.ndarray], Any] | None = None) -> Nest:
        """Returns standardised observations. For tensors, `as_tensor` converts the moments."""
        if not self._affine:
            return obs
        leaves = self._layout.flatten(obs)
        for index, mean, inverse_std in self._affine:
            if as_tensor is not None:
                mean, inverse_std = as_tensor(mean), as_tensor(inverse_std)
            z = ops.to_float((leaves[index] - mean) * inverse_std)
            leaves[index] = ops.minimum(ops.maximum(z, -_LARGEST_OBSERVATION), _LARGEST_OBSERVATION)
        return self._layout.unflatten(leaves)

    def record_observations(self, obs: Nest) -> None:
        for name, index in self._filtered.items():
            self._record(name, self._layout.flatten(obs)[index])

    def scale_rewards(self, rewards: np.ndarray, discounted_returns: np.ndarray) -> np.ndarray:
        """Records the returns, and divides the rewards by the standard deviation of returns.

        Until some have been merged, that of the pending ones is used.
        """
        self._record(_RETURNS, discounted_returns)
        moments = self.moments[_RETURNS] if self.moments[_RETURNS].rows else self._pending[_RETURNS]
        # Returns that have not varied yet say nothing about scale.
        scale = float(moments.inverse_std()) if moments.var > 0 else 1.0
        return rewards * scale

    def _record(self, name: str, values: np.ndarray) -> None:
        self.add_pending({name: Moments.of(values)})

    def add_pending(self, seen: Mapping[str, Moments]) -> None:
        for name, new in seen.items():
            self._pending[name] = self._pending[name].merged(new) if name in self._pending else new

    def take_pending(self) -> dict[str, Moments]:
        """Returns the moments of what was recorded since the last call."""
        pending, self._pending = self._pending, {}
        return pending

    def get_pending(self) -> dict[str, list[np.ndarray]]:
        return {name: list(moments) for name, moments in self._pending.items()}

    def set_pending(self, pending: Mapping[str, list[np.ndarray]]) -> None:
        self._pending = {name: Moments(*fields) for name, fields in pending.items()}

    def merge(self, pending: Mapping[str, Moments]) -> None:
        for name, moments in pending.items():
            self.moments[name] = self.moments[name].merged(moments)
        self._refresh()

    def get_weights(self) -> dict[str, np.ndarray]:
        return {
            f"{PREFIX}{name}.{field}": value.copy()
            for name, moments in self.moments.items()
            for field, value in moments._asdict().items()
        }

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        self.moments = {
            name: Moments(
                *(np.array(weights[f"{PREFIX}{name}.{f}"], float) for f in Moments._fields)
            )
            for name in self.moments
        }
        self._refresh()
