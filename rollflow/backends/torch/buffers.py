"""A batch on each tower's device."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from rollflow.backends.torch.devices import CopyStream, is_accelerator
from rollflow.core.nests import Nest, leaves, with_leaves
from rollflow.learning.minibatches import capacity_for, missing_column, tensor_dtype


class DeviceBuffer:
    """The columns that a loss reads, each copied to each device once per batch.

    Every device has every row, so that the minibatches are the same for any number of towers.
    The tensors outlive a batch, and a compiled step keeps working as the number of rows varies.
    """

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self.names: frozenset[str] = frozenset()
        self.columns: list[dict[str, Nest]] = [{} for _ in devices]
        self.signature: Hashable = None
        self._devices = devices
        self._pinned = is_accelerator(devices[0])
        self._reads_the_host = len(devices) == 1 and not self._pinned
        self._streams = [] if self._reads_the_host else [CopyStream(d) for d in devices]
        self._staged: dict[str, list[Tensor]] = {}
        self._views: dict[str, list[np.ndarray]] = {}
        self._late: set[str] = set()
        self._is_signed = False

    def load(self, names: frozenset[str], read: Callable[[str], Nest]) -> None:
        self._is_signed &= names == self.names
        self.names, self._read = names, read
        for stream in self._streams:
            stream.before_reusing_the_source()
        for name in self._staged.keys() - names - self._late:
            del self._views[name]
            for holder in (self._staged, *self.columns):
                del holder[name]
        for name in self._staged:
            if name in names:
                self._copy_in(name)
        self._sign()

    def add(self, names: Sequence[str]) -> None:
        self._late |= set(names)
        self.names |= set(names)
        self._is_signed = False
        for stream in self._streams:
            stream.before_reusing_the_source()
        for name in self._staged.keys() & set(names):
            self._copy_in(name)
        self._sign()

    def before_reading(self) -> None:
        for stream in self._streams:
            stream.before_reading()

    def column(self, name: str, tower: int) -> Nest:
        if name not in self._staged:
            if name not in self.names:
                raise missing_column(name, self.names)
            self._copy_in(name)
            self._sign()
            self.before_reading()
        return self.columns[tower][name]

    def _copy_in(self, name: str) -> None:
        column = self._read(name)
        arrays = [np.asarray(leaf) for leaf in leaves(column)]
        views = self._views.get(name, [])
        is_new = len(views) != len(arrays) or not all(map(_has_room, views, arrays))
        if is_new:
            self._staged[name] = [_room_for(array, self._pinned) for array in arrays]
            views = self._views[name] = [tensor.numpy() for tensor in self._staged[name]]
            self._is_signed = False
        for view, array in zip(views, arrays, strict=True):
            view[: len(array)] = array
        staged = self._staged[name]
        if self._reads_the_host and is_new:
            self.columns[0][name] = with_leaves(column, staged)
        for stream, device, columns in zip(
            self._streams, self._devices, self.columns, strict=False
        ):
            if is_new:
                tensors = [torch.empty_like(tensor, device=device) for tensor in staged]
                columns[name] = with_leaves(column, tensors)
            with stream.copying(into_new_memory=is_new):
                for target, source, array in zip(
                    leaves(columns[name]), staged, arrays, strict=True
                ):
                    target[: len(array)].copy_(source[: len(array)], non_blocking=True)

    def _sign(self) -> None:
        if self._is_signed:
            return
        self._is_signed = True
        self.tensors = [
            [leaf for column in columns.values() for leaf in leaves(column)]
            for columns in self.columns
        ]
        shapes = tuple((tensor.shape, tensor.dtype) for tensor in self.tensors[0])
        self.signature = self.names, tuple(self._staged), shapes


def _has_room(view: np.ndarray, array: np.ndarray) -> bool:
    same_rows = view.shape[1:] == array.shape[1:] and view.dtype == tensor_dtype(array.dtype)
    return same_rows and len(view) >= len(array)


def _room_for(array: np.ndarray, pinned: bool) -> Tensor:
    dtype = torch.from_numpy(np.empty(0, tensor_dtype(array.dtype))).dtype
    shape = (capacity_for(len(array)), *array.shape[1:])
    return torch.empty(shape, dtype=dtype, pin_memory=pinned)
