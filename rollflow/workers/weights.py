"""How weights travel: one flat buffer per policy, with its version."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rollflow.core.errors import describe


class PackedWeights(NamedTuple):
    version: int
    layout: tuple[tuple[str, str, tuple[int, ...]], ...]
    """The name, type and shape of each array."""
    buffer: np.ndarray

    @classmethod
    def of(cls, weights: Mapping[str, np.ndarray], version: int) -> "PackedWeights":
        if not isinstance(weights, Mapping):
            raise TypeError(f"get_weights must map names to arrays, not give {describe(weights)}.")
        arrays = {name: np.asarray(value) for name, value in weights.items()}
        for name, array in arrays.items():
            if array.dtype.hasobject:
                raise TypeError(f"The weight {name!r} is no array, but {describe(weights[name])}.")
        layout = tuple((name, array.dtype.str, array.shape) for name, array in arrays.items())
        data = [array.ravel().view(np.uint8) for array in arrays.values()]
        return cls(version, layout, np.concatenate([np.empty(0, np.uint8), *data]))

    def unpacked(self) -> dict[str, np.ndarray]:
        """Views of a private copy, since what Ray delivers is read-only."""
        buffer, weights, start = self.buffer.copy(), {}, 0
        for name, dtype, shape in self.layout:
            weights[name] = np.ndarray(shape, dtype, buffer, start)
            start += weights[name].nbytes
        return weights
