"""Running moments of observations and returns.

They belong to the policy and travel with its weights. Sampling only gathers new moments; they are
merged after learning, so that a batch is learned from as the policy saw it.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rollflow.core.arrays import Array, as_type, is_tensor, like, namespace, to_numpy
from rollflow.core.errors import ConfigError
from rollflow.core.nests import Nest
from rollflow.core.settings import Config
from rollflow.envs.spaces import ACTION_MASK, SpaceLayout
from rollflow.models.features import image_shape
from rollflow.tensors import ops

PREFIX = "normalizer."
RETURNS = "returns"
_OWN_RETURNS = "own returns"
_SMALLEST_VARIANCE = 1e-6
_LARGEST_OBSERVATION = 10.0


class Moments(NamedTuple):
    """The count, mean and variance of a sample. Those of tensors stay on their device."""

    rows: np.ndarray
    mean: Array
    var: Array

    @classmethod
    def of(cls, values: Array) -> "Moments":
        rows = np.array(float(len(values)))
        if is_tensor(values):
            var, mean = namespace(values).var_mean(as_type(values, "float64"), 0, correction=0)
            return cls(rows, mean, var)
        mean, var = values.mean(0, np.float64), values.var(0, np.float64)
        return cls(rows, np.asarray(mean), np.asarray(var))

    @classmethod
    def none(cls, shape: tuple[int, ...]) -> "Moments":
        return cls(np.zeros(()), np.zeros(shape), np.ones(shape))

    def merged(self, other: "Moments") -> "Moments":
        """The moments of both samples together (Chan et al. 1979), where those of `other` are."""
        rows = self.rows + other.rows
        share = float(other.rows) / max(float(rows), 1)
        xp, mean, var = (
            namespace(other.mean),
            like(self.mean, other.mean),
            like(self.var, other.var),
        )
        delta = other.mean - mean
        var = (1 - share) * var + share * other.var + share * (1 - share) * delta**2
        return Moments(np.asarray(rows), xp.asarray(mean + share * delta), xp.asarray(var))

    def inverse_std(self) -> Array:
        xp = namespace(self.var)
        return 1 / xp.sqrt(xp.clip(self.var, _SMALLEST_VARIANCE, None))

    def to_numpy(self) -> "Moments":
        return Moments(*map(to_numpy, self))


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
        self._is_frozen = config.get("freeze_filter", False)
        if self._is_frozen and not self._filtered:
            raise ConfigError("'freeze_filter' needs an 'observation_filter'.")
        if config["normalize_rewards"]:
            self.moments[RETURNS] = Moments.none(())
        self._refresh()

    @property
    def scales_rewards(self) -> bool:
        return RETURNS in self.moments

    def _refresh(self) -> None:
        filtered = (self.moments[name] for name in self._filtered)
        self.affine = [(moments.mean, moments.inverse_std()) for moments in filtered]
        """What each filtered leaf is shifted and then multiplied by."""

    def normalize(self, obs: Nest, affine: Sequence[Any] | None = None) -> Nest:
        """Returns standardised observations. A traced function passes its own copy of `affine`."""
        if not self.affine:
            return obs
        leaves = self._layout.flatten(obs)
        for index, pair in zip(self._filtered.values(), affine or self.affine, strict=True):
            mean, inverse_std = pair if affine else (like(x, leaves[index]) for x in pair)
            z = ops.to_float((leaves[index] - mean) * inverse_std)
            leaves[index] = ops.minimum(ops.maximum(z, -_LARGEST_OBSERVATION), _LARGEST_OBSERVATION)
        return self._layout.unflatten(leaves)

    def record_observations(self, obs: Nest) -> None:
        for name, index in () if self._is_frozen else self._filtered.items():
            self._record(name, self._layout.flatten(obs)[index])

    def scale_rewards(self, rewards: Array, discounted_returns: np.ndarray) -> Array:
        """Records the returns, and divides the rewards by the standard deviation of returns.

        Until some have been merged, that of all that this copy has seen is used.
        """
        self._record(RETURNS, discounted_returns)
        if not (moments := self.moments[RETURNS]).rows:
            self._record(_OWN_RETURNS, discounted_returns)
            moments = self._pending[_OWN_RETURNS]
        # Returns that have not varied yet say nothing about scale.
        scale = float(moments.inverse_std()) if moments.var > 0 else 1.0
        return rewards * scale

    def _record(self, name: str, values: Array) -> None:
        self.add_pending({name: Moments.of(values)})

    def add_pending(self, seen: Mapping[str, Moments]) -> None:
        for name, new in seen.items():
            self._pending[name] = self._pending[name].merged(new) if name in self._pending else new

    def take_pending(self) -> dict[str, Moments]:
        """Returns the moments of what was recorded since the last call."""
        pending, self._pending = self._pending, {}
        if (own := pending.pop(_OWN_RETURNS, None)) and not self.moments[RETURNS].rows:
            self._pending[_OWN_RETURNS] = own
        return pending

    def get_pending(self) -> dict[str, list[np.ndarray]]:
        return {name: list(moments.to_numpy()) for name, moments in self._pending.items()}

    def set_pending(self, pending: Mapping[str, list[np.ndarray]]) -> None:
        self._pending = {name: Moments(*fields) for name, fields in pending.items()}

    def merge(self, pending: Mapping[str, Moments]) -> None:
        for name, moments in pending.items():
            if not (self._is_frozen and name in self._filtered):
                self.moments[name] = self.moments[name].merged(moments)
        self._refresh()

    def get_weights(self) -> dict[str, np.ndarray]:
        return {
            f"{PREFIX}{name}.{field}": value.copy()
            for name, moments in self.moments.items()
            for field, value in moments.to_numpy()._asdict().items()
        }

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        self.moments = {
            name: Moments(
                *(np.array(weights[f"{PREFIX}{name}.{f}"], float) for f in Moments._fields)
            )
            for name in self.moments
        }
        self._refresh()
