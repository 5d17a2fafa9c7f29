"""A batch on each tower's device, in tensors that are padded with zeros."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import cycle

import numpy as np

from rollflow.backends.tf2 import devices
from rollflow.core.nests import map_leaves
from rollflow.learning.device_buffer import DeviceBuffer
from rollflow.learning.minibatches import capacity_for, tensor_dtype


class TFBuffer(DeviceBuffer):
    """Makes new tensors for each batch, with as many rows as the largest batch needed."""

    def __init__(self, towers: Sequence[str], shares: int) -> None:
        super().__init__(towers, shares)
        self._capacities: Counter[str] = Counter()

    def _copy_in(self, name: str) -> None:
        self.signature = None
        column = self._read(name)
        shares = [map_leaves(partial(self._padded, name, n), column) for n in range(self._shares)]
        for device, columns, share in zip(self._devices, self.columns, cycle(shares), strict=False):
            columns[name] = map_leaves(partial(devices.upload, device=device), share)

    def _padded(self, name: str, tower: int, leaf: np.ndarray) -> np.ndarray:
        array = self._share_of(np.asarray(leaf), tower)
        rows = self._capacities[name] = max(self._capacities[name], capacity_for(len(array)))
        padded = np.zeros((rows, *array.shape[1:]), tensor_dtype(array.dtype))
        padded[: len(array)] = array
        return padded
