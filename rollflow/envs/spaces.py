"""Which spaces are supported, and how their values are laid out as arrays."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tree
from gymnasium import Space, spaces

from rollflow.core.errors import ConfigError
from rollflow.core.nests import Nest, is_nested, with_leaves

ACTION_MASK = "action_mask"

_LEAF_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_NEAREST_SUPPORTED = {
    "Text": "a MultiDiscrete of a fixed number of characters",
    "Sequence": "a Box padded to a fixed length",
    "Graph": "a Dict of Boxes padded to a fixed size",
    "OneOf": "a Tuple of a Discrete and each alternative",
}


class SpaceLayout:
    """Converts between a space's values and flat lists of arrays, one for each leaf space.

    Leaves are in dm-tree's order, in which keys are sorted. `name` is used in error messages.
    """

    def __init__(self, space: Space, name: str = "obs") -> None:
        self.space = space
        self.nest = _as_nest(space, name)
        self.nested = is_nested(self.nest)
        with_paths = tree.flatten_with_path(self.nest)
        self.paths: list[tuple[Any, ...]] = [path for path, _ in with_paths]
        self.leaves: list[Any] = [leaf for _, leaf in with_paths]
        self.kinds = [(leaf.shape, leaf.dtype) for leaf in self.leaves]
        self._bounds = [(s.low, s.high) if isinstance(s, spaces.Box) else None for s in self.leaves]
        self._categorical = [index for index, box in enumerate(self._bounds) if not box]
        self.names = [".".join([name, *map(str, path)]) for path in self.paths]

    def flatten(self, value: Nest) -> list[Any]:
        """Returns the leaves of `value`. Raises `ConfigError` if one is missing."""
        if not self.nested:
            return [value]
        try:
            return [functools.reduce(operator.getitem, path, value) for path in self.paths]
        except (KeyError, IndexError, TypeError) as error:
            raise ConfigError(
                f"Wanted a value with the parts {', '.join(self.names)}, but got {error!r} "
                f"from a {type(value).__name__}."
            ) from None

    def unflatten(self, leaves: list[Any]) -> Nest:
        """Returns `leaves` in the space's structure."""
        return with_leaves(self.nest, leaves) if self.nested else leaves[0]

    def empty(self, *rows: int) -> list[np.ndarray]:
        """Returns an uninitialised array for each leaf, with these leading dimensions."""
        return [np.empty(rows + shape, dtype) for shape, dtype in self.kinds]

    def stack(self, values: Sequence[Nest]) -> list[np.ndarray]:
        """Returns new arrays, one for each leaf, with a row for each value."""
        parts = zip(*map(self.flatten, values), strict=True) if self.nested else [values]
        return self.cast(list(parts))

    def cast(self, leaves: Sequence[Any], copy: bool = True) -> list[np.ndarray]:
        """Returns each leaf's rows as an array of its space's dtype.

        Raises `ConfigError` for a wrong shape, or for a value that the dtype cannot hold. A float
        may be rounded to a narrower one.
        """
        return [self.cast_leaf(index, rows, copy) for index, rows in enumerate(leaves)]

    def cast_leaf(self, index: int, rows: Any, copy: bool = True) -> np.ndarray:
        """Does `cast` for the one leaf at `index`."""
        name, leaf, (shape, dtype) = self.names[index], self.leaves[index], self.kinds[index]
        try:
            array = np.array(rows) if copy else np.asarray(rows)
            if array.dtype != dtype:
                array = _without_loss(array, dtype)
        except (ValueError, TypeError, OverflowError) as error:
            raise ConfigError(f"A value of {name} does not fit {leaf}: {error}") from None
        if not array.ndim or array.shape[1:] != shape:
            raise ConfigError(f"{name} has shape {array.shape[1:]}, but its space is {leaf}.")
        return array

    def check_categories(self, leaves: Sequence[np.ndarray], binary: bool = False) -> None:
        """Raises `ConfigError` for a category outside its space, and with `binary` for a bit.

        Otherwise it would be one-hot in no column, and go unnoticed.
        """
        for index in self._categorical:
            name, leaf, array = self.names[index], self.leaves[index], leaves[index]
            if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
                size: Any = leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec
                outside = (array < leaf.start) | (array >= leaf.start + size)
            elif binary and isinstance(leaf, spaces.MultiBinary):
                outside = (array < 0) | (array > 1)
            else:
                continue
            if np.count_nonzero(outside):
                raise ConfigError(f"{name} holds {array[outside][0]}, which is outside {leaf}.")

    def row(self, leaves: Sequence[np.ndarray], index: int) -> Nest:
        """Returns row `index` of the leaves, as a value of the space."""
        return self.unflatten([leaf[index] for leaf in leaves])

    def clipped(self, leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Returns copies that an environment is free to change, with each Box within bounds."""
        return [
            np.minimum(np.maximum(array, bounds[0]), bounds[1]).astype(dtype, copy=False)
            if bounds
            else array.copy()
            for array, bounds, (_, dtype) in zip(leaves, self._bounds, self.kinds, strict=True)
        ]

    def bytes_per_row(self) -> int:
        return sum(int(np.prod(leaf.shape)) * leaf.dtype.itemsize for leaf in self.leaves)


def _without_loss(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if array.dtype.kind not in "biufO":
        raise TypeError(f"it is of type {array.dtype}, not {dtype}.")
    if array.dtype.kind == "b" or (array.dtype == np.float32 and dtype == np.float64):
        return array.astype(dtype)
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
    lost = np.isinf(cast) if dtype.kind == "f" else cast != array
    if np.count_nonzero(lost) and (lost := lost & (cast != array)).any():
        raise ValueError(f"{dtype} cannot hold {array[lost][0]}. Correct the space's dtype.")
    return cast


def _as_nest(space: Any, name: str) -> Nest:
    if isinstance(space, spaces.Dict | spaces.Tuple) and not len(space.spaces):
        raise ConfigError(f"The space of {name} is an empty {type(space).__name__}. Leave it out.")
    if isinstance(space, spaces.Dict):
        return {key: _as_nest(part, f"{name}.{key}") for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_as_nest(part, f"{name}.{i}") for i, part in enumerate(space.spaces))
    if isinstance(space, _LEAF_SPACES):
        return space
    kind = type(space).__name__
    raise ConfigError(
        f"The space of {name} is {kind}, which is not supported. Use "
        f"{_NEAREST_SUPPORTED.get(kind, 'a Box')}. Supported: Box, Discrete, MultiDiscrete, "
        "MultiBinary, and Dict and Tuple of them."
    )


def has_action_mask(observation_space: Space) -> bool:
    return isinstance(observation_space, spaces.Dict) and ACTION_MASK in observation_space.spaces


def as_gymnasium_space(space: Any) -> Any:
    """Converts a space of old Gym's to Gymnasium's. Anything else is returned as it is."""
    if isinstance(space, Space):
        return space
    kinds = {cls.__name__ for cls in type(space).__mro__}
    if "Box" in kinds:
        return spaces.Box(space.low, space.high, space.shape, space.dtype)
    if "Discrete" in kinds:
        return spaces.Discrete(space.n, start=getattr(space, "start", 0))
    if "MultiDiscrete" in kinds:
        return spaces.MultiDiscrete(space.nvec)
    if "MultiBinary" in kinds:
        return spaces.MultiBinary(space.n)
    if "Tuple" in kinds:
        return spaces.Tuple([as_gymnasium_space(part) for part in space.spaces])
    if "Dict" in kinds or isinstance(space, Mapping):
        parts = getattr(space, "spaces", space)
        return spaces.Dict({key: as_gymnasium_space(part) for key, part in parts.items()})
    return space
