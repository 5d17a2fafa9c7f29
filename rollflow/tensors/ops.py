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


def _op(name: str) -> Callable[..., Tensor]:
    by_type: dict[type, Callable[..., Tensor]] = {}

    def op(x: Tensor, *arguments: Any) -> Tensor:
        kind: type = type(x)
        function = by_type.get(kind)
        if function is None:
            function = by_type[kind] = _implementation(kind, name)
        return function(x, *arguments)

    op.__name__ = op.__qualname__ = name
    return op


abs = _op("abs")
exp = _op("exp")
log = _op("log")
sqrt = _op("sqrt")
tanh = _op("tanh")
relu = _op("relu")
elu = _op("elu")
silu = _op("silu")
sigmoid = _op("sigmoid")
softplus = _op("softplus")
minimum = _op("minimum")  # (x, y)
maximum = _op("maximum")  # (x, y)
clip = _op("clip")  # (x, low, high)
where = _op("where")  # (condition, x, y)
lerp = _op("lerp")  # (x, y, share of y)
stop_gradient = _op("stop_gradient")
to_float = _op("to_float")
to_int = _op("to_int")

mean = _op("mean")  # Of all entries.
amin = _op("amin")  # Of all entries.
amax = _op("amax")  # Of all entries.
norm = _op("norm")  # The Euclidean one, of all entries.
sum_last = _op("sum_last")
max_last = _op("max_last")
argmax = _op("argmax")
log_softmax = _op("log_softmax")
pick = _op("pick")  # (x [rows, n], indices [rows]) -> [rows]
one_hot = _op("one_hot")  # (indices, n)

cumsum = _op("cumsum")
split = _op("split")  # (x, n) -> n equal parts
unstack = _op("unstack")  # (x, axis) -> its slices
pad_last = _op("pad_last")  # (x, zeros at the end)
arange = _op("arange")  # (like, n): whole numbers, where `like` is

take_rows = _op("take_rows")  # (x, indices)
reshape = _op("reshape")  # (x, shape)
transpose = _op("transpose")  # (x, axes)
repeat_rows = _op("repeat_rows")  # (x [n], rows) -> [rows, n]
pad2d = _op("pad2d")  # (x [rows, channels, h, w], zeros on each side)
constant = _op("constant")  # (like, array): the array as floats, where `like` is
linear = _op("linear")  # (x, weight [out, in], bias)
conv2d = _op("conv2d")  # (x [rows, in, h, w], weight [out, in, h, w], bias, stride), unpadded

# (like, rng). NumPy draws from `rng`; a backend from its own global generator.
gumbel_like = _op("gumbel_like")
normal_like = _op("normal_like")
uniform_like = _op("uniform_like")


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    tensor_type: type = type(parts[0])
    return _implementation(tensor_type, "stack")(list(parts), axis)


def concat(parts: Sequence[Tensor], axis: int = -1) -> Tensor:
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
