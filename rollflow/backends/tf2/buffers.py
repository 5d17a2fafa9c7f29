"""A batch on each tower's device, in tensors that are padded with zeros."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from rollflow.backends.tf2 import devices
from rollflow.core.nests import map_leaves
from rollflow.learning.device_buffer import DeviceBuffer
from rollflow.learning.minibatches import capacity_for, tensor_dtype


class TFBuffer(DeviceBuffer):
    """Makes new tensors for each batch, with as many rows as the largest batch needed."""

    def __init__(self, towers: Sequence[str]) -> None:
        super().__init__(towers)
        self._capacities: Counter[str] = Counter()

    def _copy_in(self, name: str) -> None:
        self.signature = None
        staged = map_leaves(lambda leaf: self._padded(name, leaf), self._read(name))
        for device, columns in zip(self._devices, self.columns, strict=True):
            columns[name] = map_leaves(lambda leaf, to=device: devices.upload(leaf, to), staged)

    def _padded(self, name: str, leaf: np.ndarray) -> np.ndarray:
        array = np.asarray(leaf)
        rows = self._capacities[name] = max(self._capacities[name], capacity_for(len(array)))
        padded = np.zeros((rows, *array.shape[1:]), tensor_dtype(array.dtype))
        padded[: len(array)] = array
        return padded
