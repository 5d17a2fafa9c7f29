"""Losses and statistics of value estimates."""

from collections.abc import Sequence

from rollflow.batches.columns import check_one_per_row
from rollflow.learning.statistics import Spanning
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor


def squared_error(values: Tensor, targets: Tensor) -> Tensor:
    """The squared error of each row."""
    check_one_per_row(values=values, targets=targets)
    return (values - targets) ** 2


def huber(errors: Tensor) -> Tensor:
    """The Huber loss of each error: half its square up to 1, and a straight line beyond."""
    near = ops.clip(errors, -1.0, 1.0)
    return near * (errors - 0.5 * near)


def clipped_squared_error(
    values: Tensor, old_values: Tensor, targets: Tensor, clip: Tensor
) -> Tensor:
    """PPO's value loss per row, which gains nothing from moving a value by more than `clip`.

    Capping the error itself instead would stop learning on the rows that are most wrong.
    """
    clipped = old_values + ops.clip(values - old_values, -clip, clip)
    return ops.maximum(squared_error(values, targets), squared_error(clipped, targets))


def explained_variance(values: Tensor, targets: Tensor) -> Spanning:
    """The share of the targets' variance that the values explain, from -1 up to 1."""
    errors = targets - ops.stop_gradient(values)
    return Spanning(_explained_variance, (*_moments(errors), *_moments(targets)))


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    mean = ops.mean(x)
    return mean, ops.mean((x - mean) ** 2)


def _explained_variance(towers: Sequence[Sequence[Tensor]], shares: Sequence[float]) -> Tensor:
    def variance(moments: list[Sequence[Tensor]]) -> Tensor:
        if len(moments) == 1:
            return moments[0][1]
        pairs = list(zip(moments, shares, strict=True))
        overall = sum(share * mean for (mean, _), share in pairs)
        return sum(share * (var + (mean - overall) ** 2) for (mean, var), share in pairs)

    unexplained = variance([t[:2] for t in towers]) / (variance([t[2:] for t in towers]) + 1e-8)
    return ops.clip(1 - unexplained, -1.0, 1.0)
