"""The devices of a placement, and getting data onto them without making the host wait."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollflow.core.arrays import Array
from rollflow.learning.minibatches import tensor_dtype
from rollflow.learning.placement import Placement


def for_towers(placement: Placement) -> list[torch.device]:
    """Returns each tower's device. Raises `ConfigError` if there are too few GPUs."""
    if not placement.real_gpus:
        return [torch.device("cpu")] * placement.towers
    placement.check_available(torch.cuda.device_count(), "PyTorch")
    return [torch.device("cuda", index) for index in range(placement.gpus)]


def is_accelerator(device: torch.device) -> bool:
    return device.type != "cpu"


@functools.cache
def torch_dtype(dtype: Any) -> torch.dtype:
    """Returns PyTorch's name for one of NumPy's dtypes."""
    return torch.from_numpy(np.empty(0, dtype)).dtype


def dtype_for(array: Array) -> torch.dtype:
    """Returns the dtype in which a model gets an array or a tensor. Pixels stay bytes."""
    if not isinstance(array, Tensor):
        return torch_dtype(tensor_dtype(array.dtype))
    if array.dtype in (torch.uint8, torch.bool):
        return array.dtype
    return torch.float32 if array.is_floating_point() else torch.int64


def device_of(model: nn.Module) -> torch.device:
    return next((weight.device for weight in model.parameters()), torch.device("cpu"))


def generators_kept(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Restores the CPU's and the device's random generators when the block ends."""
    return torch.random.fork_rng([device] if is_accelerator(device) else [])


class CopyStream:
    """A stream that copies to a device while the device computes. On the CPU it does nothing."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module = torch.get_device_module(device)
        self._stream = self._module.Stream(device) if is_accelerator(device) else None
        self._copied = self._module.Event()

    @contextlib.contextmanager
    def copying(self, into_new_memory: bool) -> Iterator[None]:
        """Runs the block's copies on this stream."""
        if into_new_memory and self._stream is not None:
            # The allocator may have taken it from a tensor that queued work still uses.
            self._stream.wait_stream(self._module.current_stream(self._device))
        with self._module.stream(self._stream):
            yield
            self._copied.record(self._stream)

    def before_reading(self) -> None:
        """Makes the device wait for the copies. The host goes on."""
        self._copied.wait(self._module.current_stream(self._device))

    def before_reusing_the_source(self) -> None:
        """Makes the host wait for the copies."""
        self._copied.synchronize()
