"""The map from a model's actions, which span -1 to 1, to the bounds of an action space."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollflow.envs.spaces import SpaceLayout

# Environments write "no bound" as a huge number about as often as they write infinity.
_LARGEST_BOUND = 1e10


class ActionScaling:
    """Maps each entry of a Box of floats to `offset + scale * action`, for the environment.

    An entry with two bounds is stretched from [-1, 1] to those. Any other keeps its scale, and is
    moved only if 0 lies outside it. Unless `enabled`, nothing changes.
    """

    def __init__(self, actions: SpaceLayout, enabled: bool) -> None:
        self.maps = [_offset_and_scale(leaf) if enabled else None for leaf in actions.leaves]
        """`(offset, scale)` for each leaf of the space, or None for one that is left alone."""
        self._dtypes = [leaf.dtype for leaf in actions.leaves]
        self.is_identity = not any(self.maps)
        self.space: Space = actions.space
        """The action space as the model, its distribution and the batches see it."""
        if not self.is_identity:
            raw = list(map(_raw_space, actions.leaves, self.maps))
            self.space = _as_space(actions.unflatten(raw))

    def rescaled(self, leaves: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """Raw actions in the environment's units. They are not clipped yet."""
        if self.is_identity:
            return leaves
        return [
            leaf if affine is None else affine[0] + affine[1] * leaf
            for leaf, affine in zip(leaves, self.maps, strict=True)
        ]

    def unscaled(self, leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The inverse of `rescaled`, in the spaces' own dtypes."""
        each = zip(leaves, self.maps, self._dtypes, strict=True)
        return [(x if map_ is None else (x - map_[0]) / map_[1]).astype(t) for x, map_, t in each]


def _offset_and_scale(leaf: Any) -> tuple[np.ndarray, np.ndarray] | None:
    if not isinstance(leaf, spaces.Box) or np.dtype(leaf.dtype).kind != "f":
        return None
    low, high = leaf.low.astype(np.float64), leaf.high.astype(np.float64)
    dtype: Any = leaf.dtype
    largest = min(_LARGEST_BOUND, float(np.finfo(dtype).max))
    has_range = (-largest < low) & (low < high) & (high < largest)
    start, end = np.where(has_range, low, -1), np.where(has_range, high, 1)
    offset = np.where(has_range, (start + end) / 2, np.clip(0, low, high))
    scale = (end - start) / 2
    return (offset, scale) if offset.any() or (scale != 1).any() else None


def _raw_space(leaf: Any, affine: tuple[np.ndarray, np.ndarray] | None) -> Space:
    if affine is None:
        return leaf
    offset, scale = affine
    low, high = (np.array((x - offset) / scale, leaf.dtype) for x in (leaf.low, leaf.high))
    return spaces.Box(low, high, leaf.shape, leaf.dtype)


def _as_space(nest: Any) -> Space:
    if isinstance(nest, dict):
        return spaces.Dict({key: _as_space(part) for key, part in nest.items()})
    return spaces.Tuple(map(_as_space, nest)) if isinstance(nest, tuple) else nest
