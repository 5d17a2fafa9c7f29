"""PyTorch's operators that dense models come down to, in NumPy. None changes its arguments."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rollflow.tensors import numpy_ops

_DTYPES = {
    torch.float32: np.float32,
    torch.float64: np.float64,
    torch.int64: np.int64,
    torch.bool: np.bool_,
}


def _addmm(bias: Any, x: Any, weight: Any) -> Any:
    result = x.dot(weight)
    result += bias
    return result


def _layer_norm(x: Any, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    axes = tuple(range(-len(shape), 0))
    centred = x - x.mean(axes, keepdims=True)
    x = centred / np.sqrt((centred * centred).mean(axes, keepdims=True) + eps)
    x = x if weight is None else x * weight
    return (x if bias is None else x + bias), None, None


def _expand(x: Any, shape: list[int]) -> Any:
    own = (1,) * (len(shape) - x.ndim) + x.shape
    return np.broadcast_to(x, [a if b == -1 else b for a, b in zip(own, shape, strict=True)])


def _index(x: Any, axis: int, index: Any) -> Any:
    return x[(slice(None),) * (axis % x.ndim) + (index,)]


def _same(x: Any, memory_format: Any = None) -> Any:
    return x


# A call with arguments that its kernel lacks fails while it is recorded, and so is never used.
KERNELS: dict[str, Callable[..., Any]] = {
    "addmm": _addmm,
    "mm": np.dot,
    "t": lambda x: x.T,
    "permute": np.transpose,
    "transpose.int": np.swapaxes,
    "view": numpy_ops.reshape,
    "_unsafe_view": numpy_ops.reshape,
    "expand": _expand,
    "unsqueeze": np.expand_dims,
    "squeeze.dim": lambda x, axis: x.squeeze(axis) if x.shape[axis] == 1 else x,
    "select.int": _index,
    "slice.Tensor": lambda x, axis=0, a=None, b=None, step=1: _index(x, axis, slice(a, b, step)),
    "split.Tensor": lambda x, n, axis=0: np.split(x, range(n, x.shape[axis], n), axis),
    "cat": lambda parts, axis=0: np.concatenate(parts, axis),
    "clone": _same,
    "detach": _same,
    "alias": _same,
    "_to_copy": lambda x, dtype: x.astype(_DTYPES[dtype]),
    "scalar_tensor": lambda value, dtype, **_: _DTYPES[dtype](value),
    "arange": lambda end, device, pin_memory: np.arange(end),
    "embedding": lambda table, indices, *_: table[indices],
    "add.Tensor": np.add,
    "sub.Tensor": np.subtract,
    "mul.Tensor": np.multiply,
    "div.Tensor": np.divide,
    "neg": np.negative,
    "eq.Tensor": np.equal,
    "gt.Scalar": np.greater,
    "where.self": np.where,
    "clamp": lambda x, low=None, high=None: np.clip(x, low, high),
    "exp": np.exp,
    "tanh": np.tanh,
    "sigmoid": numpy_ops.sigmoid,
    "relu": numpy_ops.relu,
    "relu_": numpy_ops.relu,
    "elu": lambda x, alpha=1: np.where(x > 0, x, alpha * numpy_ops.elu(x)),
    "silu": numpy_ops.silu,
    "softplus": lambda x, beta=1, linear_from=20: numpy_ops.softplus(beta * x) / beta,
    "leaky_relu": lambda x, slope=0.01: np.where(x > 0, x, slope * x),
    "native_layer_norm": _layer_norm,
}
