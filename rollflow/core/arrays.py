"""Helpers with which one function serves NumPy's arrays and PyTorch's tensors alike.

Only `to_numpy` copies from a device, and so makes the host wait. None of them imports PyTorch.
"""

import sys
from typing import Any

import numpy as np

from rollflow.core.attributes import is_torch

Array = Any
"""A NumPy array, or a PyTorch tensor on any device."""


def is_tensor(value: Any) -> bool:
    """Whether it is one of PyTorch's tensors."""
    return type(value) is not np.ndarray and is_torch(value, "torch", "Tensor")


def namespace(array: Array) -> Any:
    """Returns the module `torch` for a tensor, and `numpy` for anything else."""
    return sys.modules["torch"] if is_tensor(array) else np


def as_type(array: Array, dtype: str) -> Array:
    """Returns it with the dtype of this name, such as `float32`. It is copied only if need be."""
    if is_tensor(array):
        return array.to(getattr(sys.modules["torch"], dtype))
    return np.asarray(array, dtype)


def copy_of(array: Array) -> Array:
    return array.clone() if is_tensor(array) else array.copy()


def to_numpy(value: Any) -> Any:
    """Returns a tensor as an array, which may share its memory, and anything else as it is."""
    if not is_tensor(value):
        return value
    is_narrow = value.itemsize < 4 and value.is_floating_point()
    is_unknown_to_numpy = is_narrow and value.dtype != sys.modules["torch"].float16
    return (value.float() if is_unknown_to_numpy else value).numpy(force=True)


def to_device(array: Array, device: Any) -> Array:
    """Returns a tensor on `device`. From the host it goes through pinned memory, without a wait."""
    torch = sys.modules["torch"]
    tensor = array if is_tensor(array) else torch.from_numpy(np.array(array))
    if torch.device(device).type == "cpu":
        return tensor.to(device)
    return (tensor.pin_memory() if tensor.is_cpu else tensor).to(device, non_blocking=True)


def like(array: Array, other: Array) -> Array:
    """Returns `array` where `other` is: as a tensor on its device, or as a NumPy array."""
    return to_device(array, other.device) if is_tensor(other) else to_numpy(array)
