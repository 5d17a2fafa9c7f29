"""A batch on each tower's device, in tensors that are reused from batch to batch."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from rollflow.backends.torch.devices import CopyStream, is_accelerator
from rollflow.core.nests import leaves, with_leaves
from rollflow.learning.device_buffer import DeviceBuffer
from rollflow.learning.minibatches import capacity_for, tensor_dtype


class TorchBuffer(DeviceBuffer):
    """Stages each column on the host. One CPU tower reads it there; other towers get a copy."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        super().__init__(devices)
        self._pinned = is_accelerator(devices[0])
        needs_copies = self._pinned or len(devices) > 1
        self._streams = [CopyStream(device) for device in devices] if needs_copies else []
        self._staged: dict[str, tuple[list[Tensor], list[np.ndarray]]] = {}
        """Each column's tensors on the host, and NumPy views of them."""

    def before_reading(self) -> None:
        for stream in self._streams:
            stream.before_reading()

    def _refresh(self, names: Collection[str]) -> None:
        for stream in self._streams:
            stream.before_reusing_the_source()
        super()._refresh(names)

    def _copy_in(self, name: str) -> None:
        column = self._read(name)
        if type(column) is np.ndarray and not self._streams and name in self.columns[0]:
            view, *others = self._staged[name][1]  # The usual case, with the least work.
            if not others and _has_room(view, column):
                view[: len(column)] = column
                return
        arrays = [np.asarray(leaf) for leaf in leaves(column)]
        staged, views = self._staged[name] if name in self.columns[0] else ([], [])
        is_new = len(views) != len(arrays) or not all(map(_has_room, views, arrays))
        if is_new:
            staged = [_room_for(array, self._pinned) for array in arrays]
            views = [tensor.numpy() for tensor in staged]
            self._staged[name], self.signature = (staged, views), None
            for device, columns in zip(self._devices, self.columns, strict=True):
                own = [torch.empty_like(t, device=device) if self._streams else t for t in staged]
                columns[name] = with_leaves(column, own)
        for view, array in zip(views, arrays, strict=True):
            view[: len(array)] = array
        for stream, columns in zip(self._streams, self.columns, strict=False):
            targets = leaves(columns[name])
            with stream.copying(into_new_memory=is_new):
                for target, source, array in zip(targets, staged, arrays, strict=True):
                    target[: len(array)].copy_(source[: len(array)], non_blocking=True)


def _has_room(view: np.ndarray, array: np.ndarray) -> bool:
    same_rows = view.shape[1:] == array.shape[1:] and view.dtype == tensor_dtype(array.dtype)
    return same_rows and len(view) >= len(array)


def _room_for(array: np.ndarray, pinned: bool) -> Tensor:
    dtype = torch.from_numpy(np.empty(0, tensor_dtype(array.dtype))).dtype
    shape = (capacity_for(len(array)), *array.shape[1:])
    return torch.empty(shape, dtype=dtype, pin_memory=pinned)
