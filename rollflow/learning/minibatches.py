"""Splitting a batch's rows into minibatches, and the minibatch as a loss sees it."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from rollflow.core.errors import check_count
from rollflow.core.nests import Nest, map_leaves
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor


def minibatch_rows(
    count: int,
    size: int,
    epochs: int,
    rng: np.random.Generator | None,
    parts: int | None = None,
    seq_lens: np.ndarray | None = None,
) -> Iterator[np.ndarray]:
    """Yields the rows of each minibatch: every row once per epoch, shuffled if there is an `rng`.

    A `size` of 0 means the whole batch. With `parts`, an epoch has that many minibatches instead.
    With `seq_lens`, the rows of each sequence stay together.
    """
    size = check_count("sgd_minibatch_size", size, least=0) or count
    for _ in range(check_count("num_sgd_iter", epochs)):
        is_split = size < count if parts is None else parts > 1
        order = np.arange(count)
        if rng is not None and is_split:
            order = rng.permutation(count if seq_lens is None else len(seq_lens))
            if seq_lens is not None:
                order = np.argsort(order.repeat(seq_lens), kind="stable")
        if parts is None:
            yield from (order[start : start + size] for start in range(0, count, size))
        else:
            yield from np.array_split(order, parts)


@functools.cache
def tensor_dtype(dtype: np.dtype) -> Any:
    """The dtype that an array takes as a tensor: float32, int64, or a byte for pixels and flags."""
    if dtype.kind not in "biuf":
        raise TypeError(f"Values of type {dtype} cannot become a tensor.")
    return np.float32 if dtype.kind == "f" else dtype if dtype in (np.uint8, bool) else np.int64


def capacity_for(rows: int) -> int:
    """Rounds up to a power of two, so that a compiled step fits batches of varying size."""
    return 1 << (rows - 1).bit_length()


class Minibatch(Mapping[str, Any]):
    """The `train_batch` of a loss. A column's rows are gathered when it is first read."""

    def __init__(self, names: frozenset[str], column: Callable[[str], Nest], rows: Tensor) -> None:
        self._names = names
        self._column = column
        self.indices = rows
        self._gathered: dict[str, Nest] = {}
        self.count = rows.shape[0]

    def __getitem__(self, name: str) -> Any:
        if name not in self._gathered:
            column = self._column(name)
            self._gathered[name] = map_leaves(lambda t: ops.take_rows(t, self.indices), column)
        return self._gathered[name]

    def whole(self, name: str) -> Nest:
        """The column of the whole batch, which `indices` point into. It may have rows to spare."""
        return self._column(name)

    def __setitem__(self, name: str, value: Any) -> None:
        self._gathered[name] = value

    def __contains__(self, name: object) -> bool:
        return name in self._names or name in self._gathered

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._names | self._gathered.keys()))

    def __len__(self) -> int:
        """The number of rows, as for a `SampleBatch`."""
        return self.count
