"""`ops` for TensorFlow."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import tensorflow as tf
from tensorflow import Tensor

from rollflow.backends.tf2.randomness import next_seed

abs = tf.abs
exp = tf.exp
log = tf.math.log
sqrt = tf.sqrt
tanh = tf.tanh
relu = tf.nn.relu
elu = tf.nn.elu
silu = tf.nn.silu
sigmoid = tf.sigmoid
softplus = tf.nn.softplus
minimum = tf.minimum
maximum = tf.maximum
where = tf.where
stop_gradient = tf.stop_gradient
mean = tf.reduce_mean
amin = tf.reduce_min
amax = tf.reduce_max
stack = tf.stack
norm = tf.norm
log_softmax = tf.nn.log_softmax
take_rows = tf.gather
transpose = tf.transpose
one_hot = tf.one_hot
concat = tf.concat
to_float = partial(tf.cast, dtype=tf.float32)
to_int = partial(tf.cast, dtype=tf.int64)
sum_last = partial(tf.reduce_sum, axis=-1)
max_last = partial(tf.reduce_max, axis=-1)
argmax = partial(tf.argmax, axis=-1)
cumsum = partial(tf.cumsum, axis=-1)
split = partial(tf.split, axis=-1)


def clip(x: Tensor, low: Any, high: Any) -> Tensor:
    return tf.minimum(tf.maximum(x, low), high)


def lerp(x: Tensor, y: Tensor, share: float) -> Tensor:
    return x + share * (y - x)


def pick(x: Tensor, indices: Tensor) -> Tensor:
    # A gather's gradient would be a scatter, which XLA runs as a loop over the rows.
    chosen = indices[:, None] == tf.range(x.shape[-1], dtype=indices.dtype)
    return tf.reduce_sum(tf.where(chosen, x, 0.0), -1)


def unstack(x: Tensor, axis: int) -> list[Tensor]:
    return tf.unstack(x, axis=axis)


def pad_last(x: Tensor, count: int) -> Tensor:
    return tf.pad(x, [(0, 0)] * (len(x.shape) - 1) + [(0, count)])


def arange(like: Tensor, n: int) -> Tensor:
    return tf.range(n, dtype=tf.int64)


def repeat_rows(x: Tensor, rows: int) -> Tensor:
    return tf.broadcast_to(x, (rows, x.shape[0]))


def pad2d(x: Tensor, width: int) -> Tensor:
    return tf.pad(x, [(0, 0), (0, 0), (width, width), (width, width)])


def constant(like: Tensor, array: Any) -> Tensor:
    return tf.constant(array, tf.float32)


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return tf.matmul(x, weight, transpose_b=True) + bias


precise_linear = linear


def conv2d(x: Tensor, weight: Tensor, bias: Tensor, stride: int) -> Tensor:
    # On CPUs TensorFlow has channels-last alone. XLA cancels the transposes between layers.
    images, kernel = tf.transpose(x, (0, 2, 3, 1)), tf.transpose(weight, (2, 3, 1, 0))
    return tf.transpose(tf.nn.conv2d(images, kernel, stride, "VALID") + bias, (0, 3, 1, 2))


def gumbel_like(like: Tensor, rng: Any) -> Tensor:
    uniform = tf.random.stateless_uniform(like.shape, next_seed(), minval=1e-20)
    return -tf.math.log(-tf.math.log(uniform))


def normal_like(like: Tensor, rng: Any) -> Tensor:
    return tf.random.stateless_normal(like.shape, next_seed())


def uniform_like(like: Tensor, rng: Any) -> Tensor:
    return tf.random.stateless_uniform(like.shape, next_seed())


def reshape(x: Tensor, shape: Sequence[Any]) -> Tensor:
    if len(shape) and shape[0] is None:  # In an export, the number of rows is not known.
        rest = math.prod(x.shape[1:]) // math.prod(size for size in shape[1:] if size != -1)
        shape = [-1, *(rest if size == -1 else size for size in shape[1:])]
    return tf.reshape(x, shape)
