"""The tensor namespace that losses, distributions and the default network are written in.

Each function runs in the library of its first argument. Beyond these, use only arithmetic,
comparison, slicing and `.shape`. Functions of one axis work on the last. Gradients flow through a
function unless its docstring says otherwise.
"""

# mypy: disable-error-code="empty-body"

import functools
import importlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

Tensor = Any
P = ParamSpec("P")
T = TypeVar("T")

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


def _op(declared: Callable[P, T]) -> Callable[P, T]:
    """Gives a declared function its body, which is that of its first argument's library."""
    signature = inspect.signature(declared)
    count = len(signature.parameters)
    by_type: dict[type, Callable[..., Tensor]] = {}

    @functools.wraps(declared)
    def op(*arguments: Any, **named: Any) -> Any:
        if named or len(arguments) != count:
            bound = signature.bind(*arguments, **named)
            bound.apply_defaults()
            arguments = bound.args
        kind: type = type(arguments[0])
        function = by_type.get(kind)
        if function is None:
            function = by_type[kind] = _implementation(kind, declared.__name__)
        return function(*arguments)

    return op


@_op
def abs(x: Tensor) -> Tensor:
    """Returns the absolute value of each entry, in the shape of `x`."""


@_op
def exp(x: Tensor) -> Tensor:
    """Returns e to the power of each entry, in the shape of `x`."""


@_op
def log(x: Tensor) -> Tensor:
    """Returns the natural logarithm of each entry, in the shape of `x`."""


@_op
def sqrt(x: Tensor) -> Tensor:
    """Returns the square root of each entry. Its gradient at 0 is infinite."""


@_op
def tanh(x: Tensor) -> Tensor:
    """Returns the hyperbolic tangent of each entry, in the shape of `x`."""


@_op
def relu(x: Tensor) -> Tensor:
    """Returns `max(x, 0)` for each entry."""


@_op
def elu(x: Tensor) -> Tensor:
    """Returns `x` where it is positive, and `exp(x) - 1` elsewhere."""


@_op
def silu(x: Tensor) -> Tensor:
    """Returns `x * sigmoid(x)` for each entry."""


@_op
def sigmoid(x: Tensor) -> Tensor:
    """Returns `1 / (1 + exp(-x))` for each entry."""


@_op
def softplus(x: Tensor) -> Tensor:
    """Returns `log(1 + exp(x))` for each entry, without overflow."""


@_op
def minimum(x: Tensor, y: Tensor) -> Tensor:
    """Returns the smaller of each pair of entries, which also gets the gradient.

    `y` is a number, or a tensor that broadcasts against `x`.
    """


@_op
def maximum(x: Tensor, y: Tensor) -> Tensor:
    """Returns the larger of each pair of entries, which also gets the gradient.

    `y` is a number, or a tensor that broadcasts against `x`.
    """


@_op
def clip(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Returns `x` limited to the bounds, which are numbers or tensors that broadcast against it.

    `x` gets no gradient beyond the bounds.
    """


@_op
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Returns `x` where the boolean tensor `condition` holds, and `y` elsewhere.

    Either may be a number. Both are computed, so an infinite derivative in the branch that is not
    chosen can still make the gradient NaN.
    """


@_op
def lerp(x: Tensor, y: Tensor, share: float) -> Tensor:
    """Returns `x + share * (y - x)`, for two tensors and a number."""


@_op
def stop_gradient(x: Tensor) -> Tensor:
    """Returns `x`, with no gradient through it."""


@_op
def to_float(x: Tensor) -> Tensor:
    """Returns `x` as float32. True becomes 1, and false 0."""


@_op
def to_int(x: Tensor) -> Tensor:
    """Returns `x` as int64, rounded towards zero. It has no gradient."""


@_op
def mean(x: Tensor) -> Tensor:
    """Returns the mean of all entries of a float tensor, as a scalar."""


@_op
def amin(x: Tensor) -> Tensor:
    """Returns the least of all entries, as a scalar."""


@_op
def amax(x: Tensor) -> Tensor:
    """Returns the greatest of all entries, as a scalar."""


@_op
def norm(x: Tensor) -> Tensor:
    """Returns the Euclidean norm of all entries, as a scalar."""


@_op
def sum_last(x: Tensor) -> Tensor:
    """Returns the sums along the last axis, from `[..., n]` to `[...]`."""


@_op
def max_last(x: Tensor) -> Tensor:
    """Returns the maxima along the last axis, from `[..., n]` to `[...]`."""


@_op
def argmax(x: Tensor) -> Tensor:
    """Returns the integer indices of the maxima along the last axis, from `[..., n]` to `[...]`.

    They have no gradient.
    """


@_op
def log_softmax(x: Tensor) -> Tensor:
    """Returns the log-probabilities of the logits along the last axis, in the shape of `x`."""


@_op
def pick(x: Tensor, indices: Tensor) -> Tensor:
    """Returns one entry of each row, as `[rows]`.

    `x` is `[rows, n]`, and `indices` is `[rows]` of int64. Only the picked entries get a gradient.
    """


@_op
def one_hot(indices: Tensor, n: int) -> Tensor:
    """Returns floats that are 1 at each integer index and 0 elsewhere, from `[...]` to `[..., n]`.

    They have no gradient.
    """


@_op
def cumsum(x: Tensor) -> Tensor:
    """Returns the running sums along the last axis, in the shape of `x`.

    Each sum includes its own entry.
    """


@_op
def split(x: Tensor, n: int) -> Sequence[Tensor]:
    """Returns `n` equal parts of the last axis, whose size must be a multiple of `n`."""


@_op
def unstack(x: Tensor, axis: int) -> Sequence[Tensor]:
    """Returns a sequence of the slices along `axis`, each without that axis."""


@_op
def pad_last(x: Tensor, count: int) -> Tensor:
    """Returns `x` with zeros at the end of its last axis, from `[..., n]` to `[..., n + count]`."""


@_op
def arange(like: Tensor, n: int) -> Tensor:
    """Returns the integers from 0 to `n - 1`, as `[n]`, in the library and on the device of the
    tensor `like`.
    """


@_op
def take_rows(x: Tensor, indices: Tensor) -> Tensor:
    """Returns the rows of `x` that `indices` names, as `[k, ...]`.

    `x` is `[rows, ...]`, and `indices` is `[k]` of int64. A row may be named twice.
    """


@_op
def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Returns the same entries in another shape. One size in the tuple may be -1."""


@_op
def transpose(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Returns `x` with its axes in the order of the tuple `axes`, such as `(1, 0)`."""


@_op
def repeat_rows(x: Tensor, rows: int) -> Tensor:
    """Returns the vector `x` in every row, from `[n]` to `[rows, n]`."""


@_op
def pad2d(x: Tensor, width: int) -> Tensor:
    """Returns the images `x`, which are `[rows, channels, h, w]`, with a border of `width` zeros on
    each side.
    """


@_op
def constant(like: Tensor, array: Any) -> Tensor:
    """Returns a NumPy array, list or number as a float32 tensor, in the library and on the device
    of the tensor `like`.

    It has no gradient.
    """


@_op
def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Returns `x @ weight.T + bias`, as `[rows, out]`.

    `x` is `[rows, in]`, `weight` is `[out, in]`, and `bias` is `[out]`.
    """


@_op
def precise_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Returns what `linear` does, in float32 whatever the `precision` is."""


@_op
def conv2d(x: Tensor, weight: Tensor, bias: Tensor, stride: int) -> Tensor:
    """Returns an unpadded convolution, as `[rows, out, h', w']`.

    `x` is `[rows, in, h, w]`, `weight` is `[out, in, kh, kw]`, `bias` is `[out]`, and `stride` is
    one integer.
    """


# NumPy draws from `rng`, and a backend from its own global generator.
@_op
def gumbel_like(like: Tensor, rng: Any = None) -> Tensor:
    """Returns standard Gumbel noise in the shape of the float tensor `like`, with no gradient.

    `rng` is a NumPy generator for arrays. In a loss, leave it out.
    """


@_op
def normal_like(like: Tensor, rng: Any = None) -> Tensor:
    """Returns standard normal noise in the shape of the float tensor `like`, with no gradient.

    `rng` is a NumPy generator for arrays. In a loss, leave it out.
    """


@_op
def uniform_like(like: Tensor, rng: Any = None) -> Tensor:
    """Returns uniform noise in `[0, 1)`, in the shape of the float tensor `like`, with no gradient.

    `rng` is a NumPy generator for arrays. In a loss, leave it out.
    """


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Joins tensors of one shape along a new axis, which is at `axis` in the result."""
    tensor_type: type = type(parts[0])
    return _implementation(tensor_type, "stack")(list(parts), axis)


def concat(parts: Sequence[Tensor], axis: int = -1) -> Tensor:
    """Joins tensors along an existing axis. Their other axes must have the same sizes."""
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
