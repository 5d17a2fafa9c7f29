"""What the compiled functions of learning and of acting have in common."""

import contextlib
import warnings
from abc import ABC
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from rollflow.backends.torch import compat, devices
from rollflow.core.seeding import global_generators_kept

# With more, the matrix products dominate, and PyTorch's own can use several threads.
_MOST_NATIVE_WEIGHTS = 2_000_000


class Compiled(ABC):  # noqa: B024
    """A traced function, which reads some tensors from outside its inputs by their addresses."""

    def _watch(self, outside: Iterable[Tensor]) -> None:
        self._outside = list(outside)
        self._addresses = [*map(Tensor.data_ptr, self._outside)]

    def is_stale(self) -> bool:
        """Whether one of those tensors has been given other memory."""
        return [*map(Tensor.data_ptr, self._outside)] != self._addresses


def suits_c(model: nn.Module) -> bool:
    """Whether the model is on the CPU, and small and dense enough to gain from plain C."""
    weights = list(model.parameters())
    is_small = sum(w.numel() for w in weights if w.requires_grad) <= _MOST_NATIVE_WEIGHTS
    return is_small and all(weight.is_cpu and weight.dim() <= 2 for weight in weights)


@contextlib.contextmanager
def tracing(device: torch.device) -> Iterator[None]:
    """The context to trace in. When that happens must not change what a seed gives."""
    with (
        global_generators_kept(),
        devices.generators_kept(device),
        warnings.catch_warnings(action="ignore"),
        compat.unchecked_distributions(),
    ):
        yield


def check_agreement(compiled: Sequence[np.ndarray], eager: Sequence[np.ndarray]) -> None:
    """Raises unless each array is about PyTorch's. Rounding can tip a row over a threshold."""
    for actual, wanted in zip(compiled, eager, strict=True):
        actual, wanted = np.asarray(actual, float), np.asarray(wanted, float)
        if np.linalg.norm(actual - wanted) > 0.05 * np.linalg.norm(wanted) + 1e-3:
            raise RuntimeError("the compiled step does not give what PyTorch gives")


def span(tensor: Tensor) -> int:
    """How many elements of memory lie from a tensor's first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


def copies(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Copies with the same strides, which `clone` keeps only for a tensor without gaps."""
    whole = ((t, t.detach().as_strided([span(t)], [1]).clone()) for t in tensors)
    return [memory.as_strided(t.shape, t.stride()) for t, memory in whole]
