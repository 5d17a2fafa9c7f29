"""A batch on each tower's device."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import tensorflow as tf

from rollflow.backends.tf2 import devices
from rollflow.core.nests import Nest, leaves, map_leaves
from rollflow.learning.minibatches import capacity_for, missing_column, tensor_dtype


class DeviceBuffer:
    """The columns that a loss reads, each copied to each device once per batch.

    Every device has every row, so that the minibatches are the same for any number of towers.
    Rows are padded, so that a compiled step keeps working as their number varies.
    """

    def __init__(self, towers: Sequence[str]) -> None:
        self.names: frozenset[str] = frozenset()
        self.columns: list[dict[str, Nest]] = [{} for _ in towers]
        self._devices = towers
        self._capacities: Counter[str] = Counter()

    def load(self, names: frozenset[str], read: Callable[[str], Nest]) -> None:
        self.names, self._read = names, read
        wanted = [name for name in self.columns[0] if name in names]
        self.columns = [{} for _ in self._devices]
        for name in wanted:
            self._copy_in(name)

    def add(self, names: Sequence[str]) -> None:
        self.names |= set(names)
        for name in names:
            self._copy_in(name)

    def column(self, name: str, tower: int) -> Nest:
        if name not in self.columns[tower]:
            if name not in self.names:
                raise missing_column(name, self.names)
            self._copy_in(name)
        return self.columns[tower][name]

    def signature(self) -> Hashable:
        tensors = leaves(self.columns[0])
        return self.names, frozenset(self.columns[0]), tuple((*t.shape, t.dtype) for t in tensors)

    def _copy_in(self, name: str) -> None:
        with tf.device(devices.CPU):
            staged = map_leaves(lambda leaf: self._padded(name, leaf), self._read(name))
        for device, columns in zip(self._devices, self.columns, strict=True):
            columns[name] = map_leaves(lambda leaf, to=device: devices.upload(leaf, to), staged)

    def _padded(self, name: str, leaf: np.ndarray) -> tf.Tensor:
        array = np.asarray(leaf)
        rows = self._capacities[name] = max(self._capacities[name], capacity_for(len(array)))
        padded = np.zeros((rows, *array.shape[1:]), tensor_dtype(array.dtype))
        padded[: len(array)] = array
        return tf.convert_to_tensor(padded)
