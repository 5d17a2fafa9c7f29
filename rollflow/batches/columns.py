"""Operations on columns: arrays with rows on the first axis, or dicts and tuples of them."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollflow.core.arrays import Array, as_type, is_tensor, like, namespace
from rollflow.core.errors import describe
from rollflow.core.nests import Nest, leaves, map_leaves


def as_column(name: str, value: Any) -> Nest:
    """Converts `value` to a column. Raises `ValueError` if it has no rows, or ragged ones."""
    if type(value) is np.ndarray and value.ndim:
        return value
    if isinstance(value, Mapping):
        return {key: as_column(f"{name}.{key}", part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(as_column(f"{name}.{index}", part) for index, part in enumerate(value))
    try:
        array = value if hasattr(value, "shape") else np.asarray(value)
    except ValueError as error:
        raise ValueError(f"The rows of column {name!r} differ in shape.") from error
    if len(array.shape) == 0:
        raise ValueError(f"Column {name!r} needs one entry per row, but is {describe(value)}.")
    return array


def row_counts(column: Nest) -> set[int]:
    """Returns the distinct numbers of rows among a column's arrays."""
    return {leaf.shape[0] for leaf in leaves(column)}


def take_rows(column: Nest, rows: Any) -> Nest:
    """Returns the rows that an index, a slice, or an array of indices or flags picks."""
    if type(column) is np.ndarray and type(rows) is np.ndarray:
        return column[rows]
    is_array = isinstance(rows, np.ndarray) or is_tensor(rows)
    return map_leaves(lambda x: x[like(rows, x) if is_array else rows], column)


def concat_columns(columns: Sequence[Nest]) -> Nest:
    """Joins columns. If some are on a device, so is the result."""

    def joined(*parts: Array) -> Array:
        if (tensor := next(filter(is_tensor, parts), None)) is None:
            return np.concatenate(parts)
        return namespace(tensor).cat([like(part, tensor) for part in parts])

    return map_leaves(joined, *columns)


def check_one_per_row(**arrays: Any) -> None:
    """Raises `ValueError` unless all arrays have one shape, [rows].

    Otherwise [rows, 1] would silently broadcast against [rows].
    """
    shapes = {name: tuple(np.shape(array)) for name, array in arrays.items()}
    if len(set(shapes.values())) > 1 or any(len(shape) != 1 for shape in shapes.values()):
        raise ValueError(f"Each of these must have the shape [rows]: {shapes}.")


def non_finite_rows(array: Any) -> np.ndarray:
    """Returns the indices of the rows that hold a NaN or an infinity."""
    if array.dtype.kind != "f" or np.count_nonzero(np.isfinite(array)) == array.size:
        return np.empty(0, np.int64)
    return np.flatnonzero(~np.isfinite(array).reshape(len(array), -1).all(axis=1))


class CompressedArray:
    """An immutable, zlib-compressed array that still reports its shape and dtype."""

    def __init__(self, array: np.ndarray) -> None:
        self.shape, self.dtype = array.shape, array.dtype
        self._data = zlib.compress(array.tobytes(), level=1)
        self.nbytes = len(self._data)

    def decompress(self) -> np.ndarray:
        return np.frombuffer(bytearray(zlib.decompress(self._data)), self.dtype).reshape(self.shape)

    def copy(self) -> "CompressedArray":
        return self


def compressed(leaf: Any) -> Any:
    plain = isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject
    return CompressedArray(leaf) if plain else leaf


def decompressed(leaf: Any) -> Any:
    return leaf.decompress() if isinstance(leaf, CompressedArray) else leaf


def standardized(column: Array) -> Array:
    """Returns the column with mean 0 and standard deviation 1, as float32."""
    xp, values = namespace(column), as_type(column, "float64")
    centred = values - values.mean()
    return as_type(centred / xp.clip(xp.sqrt((centred * centred).mean()), 1e-8, None), "float32")
