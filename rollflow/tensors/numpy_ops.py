"""`ops` for NumPy. Sampling uses it: on a few rows it is several times faster than a backend."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

abs = np.abs
exp = np.exp
log = np.log
sqrt = np.sqrt
tanh = np.tanh
minimum = np.minimum
maximum = np.maximum
clip = np.clip
where = np.where
mean = np.mean
amin = np.min
amax = np.max
stack = np.stack
norm = np.linalg.norm
transpose = np.transpose
concat = np.concatenate

_ZERO = np.zeros((), np.float32)  # Twice as fast as a Python number.


def relu(x: ndarray) -> ndarray:
    return np.maximum(x, _ZERO)


def elu(x: ndarray) -> ndarray:
    return np.where(x > 0, x, np.expm1(np.minimum(x, 0)))


def sigmoid(x: ndarray) -> ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def silu(x: ndarray) -> ndarray:
    return x * sigmoid(x)


def softplus(x: ndarray) -> ndarray:
    return np.logaddexp(x, 0)


def lerp(x: ndarray, y: ndarray, share: float) -> ndarray:
    return x + share * (y - x)


def stop_gradient(x: ndarray) -> ndarray:
    return x


def to_float(x: ndarray) -> ndarray:
    return np.asarray(x, np.float32)


def to_int(x: ndarray) -> ndarray:
    return np.asarray(x, np.int64)


def sum_last(x: ndarray) -> ndarray:
    return np.add.reduce(x, -1)


def max_last(x: ndarray) -> ndarray:
    return np.maximum.reduce(x, -1)


def argmax(x: ndarray) -> ndarray:
    return x.argmax(-1)


def log_softmax(x: ndarray) -> ndarray:
    if x.shape[-1] < 8:  # NumPy is slow to reduce many short rows that lie side by side.
        x = np.asfortranarray(x)
    shifted = x - np.maximum.reduce(x, -1, keepdims=True)
    return shifted - np.log(np.add.reduce(np.exp(shifted), -1, keepdims=True))


def pick(x: ndarray, indices: ndarray) -> ndarray:
    return x[np.arange(len(x)), indices]


def one_hot(indices: ndarray, n: int) -> ndarray:
    return (indices[..., None] == np.arange(n)).astype(np.float32)


def cumsum(x: ndarray) -> ndarray:
    return x.cumsum(-1)


def split(x: ndarray, n: int) -> list[ndarray]:
    size = x.shape[-1] // n
    return [x[..., start : start + size] for start in range(0, n * size, size)]


def unstack(x: ndarray, axis: int) -> list[ndarray]:
    return [x[(slice(None),) * (axis % x.ndim) + (index,)] for index in range(x.shape[axis])]


def pad_last(x: ndarray, count: int) -> ndarray:
    return np.concatenate([x, np.zeros((*x.shape[:-1], count), x.dtype)], -1)


def arange(like: ndarray, n: int) -> ndarray:
    return np.arange(n)


def take_rows(x: ndarray, indices: ndarray) -> ndarray:
    return x[indices]


def reshape(x: ndarray, shape: Sequence[int]) -> ndarray:
    return x.reshape(shape)


def repeat_rows(x: ndarray, rows: int) -> ndarray:
    return x[None].repeat(rows, 0)


def pad2d(x: ndarray, width: int) -> ndarray:
    return np.pad(x, [(0, 0), (0, 0), (width, width), (width, width)])


def constant(like: ndarray, array: Any) -> ndarray:
    return np.asarray(array, np.float32)


def linear(x: ndarray, weight: ndarray, bias: ndarray) -> ndarray:
    result = x.dot(weight.T)
    result += bias
    return result


precise_linear = linear


def conv2d(x: ndarray, weight: ndarray, bias: ndarray, stride: int) -> ndarray:
    windows = np.lib.stride_tricks.sliding_window_view(x, weight.shape[2:], axis=(2, 3))
    result = np.tensordot(windows[:, :, ::stride, ::stride], weight, ((1, 4, 5), (1, 2, 3)))
    return (result + bias).transpose(0, 3, 1, 2)


def gumbel_like(like: ndarray, rng: Any) -> ndarray:
    return (rng or np.random).gumbel(size=like.shape)


def normal_like(like: ndarray, rng: Any) -> ndarray:
    return (rng or np.random).standard_normal(like.shape).astype(np.float32)


def uniform_like(like: ndarray, rng: Any) -> ndarray:
    return (rng or np.random).random(like.shape)
