"""The tensor namespace that losses, distributions and the default network are written in.

Each function runs in the library of its first argument. Beyond these, use only arithmetic,
comparison, slicing and `.shape`. Functions of one axis work on the last.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

Tensor = Any

_IMPLEMENTATIONS = {
    "torch": "rollflow.backends.torch.ops",
    "tensorflow": "rollflow.backends.tf2.ops",
    "keras": "rollflow.backends.tf2.ops",
}


@functools.cache
def _implementation(tensor_type: type, name: str) -> Callable[..., Tensor]:
    libraries = (cls.__module__.partition(".")[0] for cls in tensor_type.__mro__)
    found = (_IMPLEMENTATIONS[library] for library in libraries if library in _IMPLEMENTATIONS)
    return getattr(importlib.import_module(next(found, "rollflow.tensors.numpy_ops")), name)


def _op(name: str, doc: str) -> Callable[..., Tensor]:
    by_type: dict[type, Callable[..., Tensor]] = {}

    def op(x: Tensor, *arguments: Any) -> Tensor:
        kind: type = type(x)
        function = by_type.get(kind)
        if function is None:
            function = by_type[kind] = _implementation(kind, name)
        return function(x, *arguments)

    op.__name__, op.__qualname__, op.__doc__ = name, name, doc
    return op


abs = _op("abs", "abs(x): the absolute value of each entry.")
exp = _op("exp", "exp(x): e to the power of each entry.")
log = _op("log", "log(x): the natural logarithm of each entry.")
sqrt = _op("sqrt", "sqrt(x): the square root of each entry.")
tanh = _op("tanh", "tanh(x): the hyperbolic tangent of each entry.")
relu = _op("relu", "relu(x): max(x, 0) for each entry.")
elu = _op("elu", "elu(x): x where it is positive, and exp(x) - 1 elsewhere.")
silu = _op("silu", "silu(x): x * sigmoid(x) for each entry.")
sigmoid = _op("sigmoid", "sigmoid(x): 1 / (1 + exp(-x)) for each entry.")
softplus = _op("softplus", "softplus(x): log(1 + exp(x)) for each entry.")
minimum = _op("minimum", "minimum(x, y): the smaller of each pair. `y` may be a number.")
maximum = _op("maximum", "maximum(x, y): the larger of each pair. `y` may be a number.")
clip = _op("clip", "clip(x, low, high): `x` limited to the bounds, which may be numbers.")
where = _op("where", "where(condition, x, y): `x` where the condition holds, and `y` elsewhere.")
lerp = _op("lerp", "lerp(x, y, share): x + share * (y - x).")
stop_gradient = _op("stop_gradient", "stop_gradient(x): `x`, with no gradient through it.")
to_float = _op("to_float", "to_float(x): `x` as float32.")
to_int = _op("to_int", "to_int(x): `x` as int64.")

mean = _op("mean", "mean(x): the mean of all entries.")
amin = _op("amin", "amin(x): the least of all entries.")
amax = _op("amax", "amax(x): the greatest of all entries.")
norm = _op("norm", "norm(x): the Euclidean norm of all entries.")
sum_last = _op("sum_last", "sum_last(x): the sums along the last axis.")
max_last = _op("max_last", "max_last(x): the maxima along the last axis.")
argmax = _op("argmax", "argmax(x): the indices of the maxima along the last axis.")
log_softmax = _op("log_softmax", "log_softmax(x): the log-probabilities of these logits.")
pick = _op("pick", "pick(x [rows, n], indices [rows]): one entry of each row, as [rows].")
one_hot = _op("one_hot", "one_hot(indices, n): floats with a new last axis of size `n`.")

cumsum = _op("cumsum", "cumsum(x): the running sums along the last axis.")
split = _op("split", "split(x, n): `n` equal parts of the last axis.")
unstack = _op("unstack", "unstack(x, axis): the slices along an axis, without that axis.")
pad_last = _op("pad_last", "pad_last(x, count): `x` with zeros at the end of its last axis.")
arange = _op("arange", "arange(like, n): the integers below `n`, on the device of `like`.")

take_rows = _op("take_rows", "take_rows(x, indices): the rows that an integer tensor names.")
reshape = _op("reshape", "reshape(x, shape): the same entries in another shape.")
transpose = _op("transpose", "transpose(x, axes): `x` with its axes in this order.")
repeat_rows = _op("repeat_rows", "repeat_rows(x [n], rows): `x` in every row of [rows, n].")
pad2d = _op("pad2d", "pad2d(x [rows, channels, h, w], width): the images with a border of zeros.")
constant = _op("constant", "constant(like, array): the array as floats, on the device of `like`.")
linear = _op("linear", "linear(x, weight [out, in], bias): x @ weight.T + bias.")
precise_linear = _op("precise_linear", "`linear`, in float32 whatever the `precision` is.")
conv2d = _op("conv2d", "conv2d(x, weight [out, in, h, w], bias, stride): unpadded, channels first.")

# NumPy draws from `rng`, and a backend from its own global generator.
gumbel_like = _op("gumbel_like", "gumbel_like(like, rng): Gumbel noise, shaped as `like`.")
normal_like = _op("normal_like", "normal_like(like, rng): standard normal noise, shaped as `like`.")
uniform_like = _op("uniform_like", "uniform_like(like, rng): noise in [0, 1), shaped as `like`.")


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    tensor_type: type = type(parts[0])
    return _implementation(tensor_type, "stack")(list(parts), axis)


def concat(parts: Sequence[Tensor], axis: int = -1) -> Tensor:
    """Joins tensors along an existing axis."""
    tensor_type: type = type(parts[0])
    return parts[0] if len(parts) == 1 else _implementation(tensor_type, "concat")(parts, axis)


__all__ = [
    "abs", "amax", "amin", "arange", "argmax", "clip", "concat", "constant", "conv2d", "cumsum",
    "elu", "exp", "gumbel_like", "lerp", "linear", "log", "log_softmax", "max_last", "maximum",
    "mean", "minimum", "norm", "normal_like", "one_hot", "pad2d", "pad_last", "pick", "relu",
    "repeat_rows", "reshape", "sigmoid", "silu", "softplus", "split", "sqrt", "stack",
    "stop_gradient", "sum_last", "take_rows", "tanh", "to_float", "to_int", "transpose",
    "uniform_like", "unstack", "where",
]  # fmt: skip
