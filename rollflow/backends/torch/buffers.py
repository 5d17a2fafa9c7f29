"""A batch on each tower's device, in tensors that are reused from batch to batch."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollflow.backends.torch.devices import CopyStream, dtype_for, is_accelerator
from rollflow.core.arrays import Array, is_tensor, to_device
from rollflow.core.nests import Nest, leaves, with_leaves
from rollflow.learning.device_buffer import DeviceBuffer
from rollflow.learning.minibatches import capacity_for, tensor_dtype


class TorchBuffer(DeviceBuffer):
    """Stages each array on the host. One CPU tower reads it there; other towers get a copy.

    Those copies run beside the devices' other work. A tensor is copied in order with that instead.
    """

    def __init__(self, devices: Sequence[torch.device], shares: int) -> None:
        super().__init__(devices, shares)
        self.copies_in_order = False
        """Set this once updates that the host does not wait for may be reading the columns."""
        self._pinned = is_accelerator(devices[0])
        needs_copies = self._pinned or len(devices) > 1
        self._streams = [CopyStream(device) for device in devices] if needs_copies else []
        self._staged: dict[str, tuple[list[Tensor], list[np.ndarray]]] = {}
        """Each column's tensors on the host, as [shares, rows, ...], and NumPy views of them."""

    def before_reading(self) -> None:
        for stream in self._streams:
            stream.before_reading()

    def _refresh(self, names: Collection[str]) -> None:
        for stream in self._streams if self._staged and not self.copies_in_order else ():
            stream.before_reusing_the_source()
        super()._refresh(names)

    def _copy_in(self, name: str) -> None:
        column = self._read(name)
        staged, views = self._staged.get(name, ([], [])) if name in self.columns[0] else ([], [])
        if type(column) is np.ndarray and not self._streams and len(views) == 1:
            view = views[0][0]  # The usual case, with the least work.
            if view.dtype == tensor_dtype(column.dtype) and _has_room(view, column):
                view[: len(column)] = column
                return
        arrays = [leaf if is_tensor(leaf) else np.asarray(leaf) for leaf in leaves(column)]
        if self.copies_in_order or any(map(is_tensor, arrays)):
            self._staged.pop(name, None)
            self._copy_in_order(name, column, arrays)
            return
        if is_new := not self._fits([tensor[0] for tensor in staged], arrays):
            staged = [self._room(x, self._shares, pin_memory=self._pinned) for x in arrays]
            views = [tensor.numpy() for tensor in staged]
            self._staged[name] = staged, views
            self._allocate(name, column, arrays)
            if not self._streams:
                self.columns[0][name] = with_leaves(column, [tensor[0] for tensor in staged])
        for view, array in zip(views, arrays, strict=True):
            for number in range(self._shares):
                share = self._share_of(array, number)
                view[number, : len(share)] = share
        for tower, stream in enumerate(self._streams):
            targets = leaves(self.columns[tower][name])
            with stream.copying(into_new_memory=is_new):
                for target, source, array in zip(targets, staged, arrays, strict=True):
                    rows = len(self._share_of(array, tower))
                    target[:rows].copy_(source[tower % self._shares, :rows], non_blocking=True)

    def _copy_in_order(self, name: str, column: Nest, arrays: list[Array]) -> None:
        self.before_reading()
        if not self._fits(leaves(self.columns[0].get(name, ())), arrays):
            self._allocate(name, column, arrays)
        for tower, (device, columns) in enumerate(zip(self._devices, self.columns, strict=True)):
            for target, array in zip(leaves(columns[name]), arrays, strict=True):
                share = self._share_of(array, tower)
                target[: len(share)].copy_(to_device(share, device))

    def _fits(self, tensors: Sequence[Tensor], arrays: Sequence[Array]) -> bool:
        return len(tensors) == len(arrays) and all(
            tensor.dtype == dtype_for(array) and _has_room(tensor, self._share_of(array, 0))
            for tensor, array in zip(tensors, arrays, strict=True)
        )

    def _allocate(self, name: str, column: Nest, arrays: Sequence[Array]) -> None:
        self.signature = None
        for device, columns in zip(self._devices, self.columns, strict=True):
            columns[name] = with_leaves(column, [self._room(x, device=device) for x in arrays])

    def _room(self, array: Array, *outer: int, **options: Any) -> Tensor:
        shape = *outer, capacity_for(len(self._share_of(array, 0))), *array.shape[1:]
        return torch.empty(shape, dtype=dtype_for(array), **options)


def _has_room(room: Array, array: Array) -> bool:
    return room.shape[1:] == array.shape[1:] and len(room) >= len(array)
