"""`ops` for PyTorch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

abs = torch.abs
exp = torch.exp
log = torch.log
sqrt = torch.sqrt
relu = torch.relu
elu = functional.elu
silu = functional.silu
sigmoid = torch.sigmoid
softplus = functional.softplus
where = torch.where
lerp = torch.lerp
mean = torch.mean
amin = torch.min
amax = torch.max
stack = torch.stack
unstack = torch.unbind
norm = torch.linalg.vector_norm
reshape = torch.reshape
transpose = torch.permute
linear = functional.linear
stop_gradient = torch.detach
to_float = Tensor.float
to_int = Tensor.long
concat = torch.cat

_MOST_CONSTANTS = 64
_constants: dict[Any, Tensor] = {}


def tanh(x: Tensor) -> Tensor:
    # The same function. PyTorch's CPU sigmoid is several times faster than its tanh.
    return (2 * x).sigmoid_().mul(2).sub_(1) if x.is_cpu else x.tanh()


def minimum(x: Tensor, y: Any) -> Tensor:
    return torch.minimum(x, y) if isinstance(y, Tensor) else x.clamp(max=y)


def maximum(x: Tensor, y: Any) -> Tensor:
    return torch.maximum(x, y) if isinstance(y, Tensor) else x.clamp(min=y)


def clip(x: Tensor, low: Any, high: Any) -> Tensor:
    if isinstance(low, Tensor) == isinstance(high, Tensor):
        return x.clamp(low, high)
    return x.clamp(min=low).clamp(max=high)


def sum_last(x: Tensor) -> Tensor:
    return x.sum(-1)


def max_last(x: Tensor) -> Tensor:
    return x.amax(-1)


def argmax(x: Tensor) -> Tensor:
    return x.argmax(-1)


def log_softmax(x: Tensor) -> Tensor:
    return x.log_softmax(-1)


def pick(x: Tensor, indices: Tensor) -> Tensor:
    return x.gather(-1, indices[:, None])[:, 0]


def one_hot(indices: Tensor, n: int) -> Tensor:
    return (indices[..., None] == torch.arange(n, device=indices.device)).float()


def cumsum(x: Tensor) -> Tensor:
    return x.cumsum(-1)


def split(x: Tensor, n: int) -> Sequence[Tensor]:
    return x.chunk(n, -1)


def pad_last(x: Tensor, count: int) -> Tensor:
    return functional.pad(x, (0, count))


def arange(like: Tensor, n: int) -> Tensor:
    return torch.arange(n, device=like.device)


def take_rows(x: Tensor, indices: Tensor) -> Tensor:
    return x.index_select(0, indices)


def repeat_rows(x: Tensor, rows: int) -> Tensor:
    return x.expand(rows, -1)


def pad2d(x: Tensor, width: int) -> Tensor:
    return functional.pad(x, (width,) * 4)


def constant(like: Tensor, array: Any) -> Tensor:
    array = np.asarray(array, np.float32)
    if like.is_cpu:
        return torch.tensor(array)
    # Kept, since each upload would make the host wait, and could be in no CUDA graph.
    key = like.device, array.shape, array.tobytes()
    if (known := _constants.get(key)) is not None:
        return known.clone()
    if len(_constants) >= _MOST_CONSTANTS:
        del _constants[next(iter(_constants))]
    if type(tensor := torch.tensor(array, device=like.device)) is Tensor:  # Not a tracer's.
        _constants[key] = tensor
    return tensor.clone()


def precise_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if not torch.is_autocast_enabled(kind := "cpu" if x.is_cpu else "cuda"):
        return linear(x, weight, bias)
    with torch.autocast(kind, enabled=False):
        return linear(x.float(), weight, bias)


def conv2d(x: Tensor, weight: Tensor, bias: Tensor, stride: int) -> Tensor:
    # Channels-last is about a quarter faster on CPUs.
    return functional.conv2d(x.contiguous(memory_format=torch.channels_last), weight, bias, stride)


# A `Rollout` has drawn its noise beforehand, and passes a function that hands it out as `rng`.
def gumbel_like(like: Tensor, rng: Any) -> Tensor:
    return (
        rng("gumbel_like", like) if callable(rng) else -torch.empty_like(like).exponential_().log()
    )


def normal_like(like: Tensor, rng: Any) -> Tensor:
    return rng("normal_like", like) if callable(rng) else torch.randn_like(like)


def uniform_like(like: Tensor, rng: Any) -> Tensor:
    return rng("uniform_like", like) if callable(rng) else torch.rand_like(like)
