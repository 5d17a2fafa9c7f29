"""Composite operators in terms of those that `kernels` has a loop for.

Each takes the arguments of the ATen operator that it is named after. It returns `NotImplemented`
for a case that it leaves to PyTorch.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = x - x.amax(dim, True)
    return shifted - shifted.exp().sum(dim, True).log()


def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    weights = (x - x.amax(dim, True)).exp()
    return weights / weights.sum(dim, True)


def _logsumexp(x: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    largest = x.amax(dim, True)
    largest = largest.masked_fill(largest.abs() == torch.inf, 0)
    total = (x - largest).exp().sum(dim, True).log() + largest
    return total if keepdim else total.squeeze(tuple(dim))


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    total = x.sum(dim, keepdim, dtype=dtype)
    return total / (x.numel() // max(total.numel(), 1))


def _norm(x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, **more: Any) -> Any:
    return (x * x).sum(dim, keepdim, **more).sqrt() if order == 2 else NotImplemented


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    first = tensors[0]
    if any((t.dim(), t.dtype) != (first.dim(), first.dtype) for t in tensors):
        return NotImplemented
    shape, sizes = list(first.shape), [t.shape[dim] for t in tensors]
    shape[dim] = sum(sizes)
    joined = first.new_empty(shape)
    for part, tensor in zip(joined.split_with_sizes(sizes, dim), tensors, strict=True):
        part.copy_(tensor)
    return joined


def _select_backward(gradient: Tensor, shape: Sequence[int], dim: int, index: int) -> Tensor:
    whole = gradient.new_zeros(shape)
    whole.select(dim, index).copy_(gradient)
    return whole


def _slice_backward(gradient: Tensor, shape: Sequence[int], *span: int) -> Tensor:
    whole = gradient.new_zeros(shape)
    torch.ops.aten.slice(whole, *span).copy_(gradient)
    return whole


def _mse_loss(x: Tensor, target: Tensor, reduction: int = 1) -> Tensor:
    squares = (x - target) ** 2
    return squares.mean() if reduction == 1 else squares.sum() if reduction == 2 else squares


def _mse_loss_backward(gradient: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return (x - target) * (gradient * (2 / x.numel() if reduction == 1 else 2))


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "_log_softmax": _log_softmax,
    "_log_softmax_backward_data": lambda g, y, dim, _: g - y.exp() * g.sum(dim, True),
    "_softmax": _softmax,
    "_softmax_backward_data": lambda g, y, dim, _: y * (g - (g * y).sum(dim, True)),
    "cat": _cat,
    "lift_fresh": torch.clone,  # A literal, which the function may go on to change in place.
    "linalg_vector_norm": _norm,
    "logsumexp": _logsumexp,
    "max": lambda x: x.amax(),
    "max.dim": lambda x, dim, keepdim=False: (x.amax(dim, keepdim), x.argmax(dim, keepdim)),
    "mean": _mean,
    "mean.dim": _mean,
    "min": lambda x: x.amin(),
    "mse_loss": _mse_loss,
    "mse_loss_backward": _mse_loss_backward,
    "scatter_add": lambda x, *arguments: x.clone().scatter_add_(*arguments),
    "select_backward": _select_backward,
    "slice_backward": _slice_backward,
    "stack": lambda tensors, dim=0: _cat([t.unsqueeze(dim) for t in tensors], dim),
}
