"""A batch on the device, and minibatches gathered from it."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollflow.core.errors import suggest
from rollflow.core.nests import Nest, leaves, map_leaves, with_leaves


def tensor_dtype(dtype: np.dtype) -> Any:
    """Floats are single precision, and integers can index. Pixels and flags stay a byte each."""
    if dtype.kind not in "biuf":
        raise TypeError(f"Values of type {dtype} cannot become a tensor.")
    return np.float32 if dtype.kind == "f" else dtype if dtype in (np.uint8, bool) else np.int64


class DeviceBuffer:
    """The columns that a loss reads, each copied in once per batch.

    Its tensors outlive a batch and have room to spare, so a compiled step, which is fixed to
    their shapes, keeps working as the number of rows varies.
    """

    def __init__(self) -> None:
        self.names: frozenset[str] = frozenset()
        self.columns: dict[str, Nest] = {}
        self.signature: Hashable = None

    def load(self, names: frozenset[str], read: Callable[[str], Nest]) -> None:
        self.names, self._read = names, read
        self.columns = {name: column for name, column in self.columns.items() if name in names}
        for name in self.columns:
            self._copy_in(name)
        self._sign()

    def column(self, name: str) -> Nest:
        if name not in self.columns:
            if name not in self.names:
                hint = suggest(name, sorted(self.names))
                raise KeyError(f"The loss reads {name!r}, but the batch has no such column. {hint}")
            self._copy_in(name)
            self._sign()
        return self.columns[name]

    def _copy_in(self, name: str) -> None:
        column = self._read(name)
        arrays = [np.asarray(leaf) for leaf in leaves(column)]
        tensors = leaves(self.columns[name]) if name in self.columns else []
        if len(tensors) != len(arrays) or not all(map(_has_room, tensors, arrays)):
            tensors = [_room_for(array) for array in arrays]
        for tensor, array in zip(tensors, arrays, strict=True):
            tensor.numpy()[: len(array)] = array
        self.columns[name] = with_leaves(column, tensors)

    def _sign(self) -> None:
        self.tensors = [leaf for column in self.columns.values() for leaf in leaves(column)]
        shapes = tuple((tensor.shape, tensor.dtype) for tensor in self.tensors)
        self.signature = self.names, tuple(self.columns), shapes


def _has_room(tensor: Tensor, array: np.ndarray) -> bool:
    view = tensor.numpy()
    same_rows = view.shape[1:] == array.shape[1:] and view.dtype == tensor_dtype(array.dtype)
    return same_rows and len(view) >= len(array)


def _room_for(array: np.ndarray) -> Tensor:
    capacity = 1 << (len(array) - 1).bit_length()
    dtype = torch.from_numpy(np.empty(0, tensor_dtype(array.dtype))).dtype
    return torch.empty((capacity, *array.shape[1:]), dtype=dtype)


class Minibatch(Mapping[str, Any]):
    """The `train_batch` of a loss. A column's rows are gathered when it is first read."""

    def __init__(self, names: frozenset[str], column: Callable[[str], Nest], rows: Tensor) -> None:
        self._names = names
        self._column = column
        self._rows = rows
        self._gathered: dict[str, Nest] = {}
        self.count = rows.shape[0]

    def __getitem__(self, name: str) -> Any:
        if name not in self._gathered:
            column = self._column(name)
            self._gathered[name] = map_leaves(lambda t: t.index_select(0, self._rows), column)
        return self._gathered[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._gathered[name] = value

    def __contains__(self, name: object) -> bool:
        return name in self._names or name in self._gathered

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._names | self._gathered.keys()))

    def __len__(self) -> int:
        """The number of rows, as for a `SampleBatch`."""
        return self.count
