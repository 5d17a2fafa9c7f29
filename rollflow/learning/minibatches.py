"""Splitting a batch's rows into minibatches, and the minibatch as a loss sees it."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from rollflow.core.arrays import Array
from rollflow.core.errors import ConfigError, check_count
from rollflow.core.nests import Nest, map_leaves
from rollflow.learning.placement import shard_sizes
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor


def minibatch_rows(
    count: int,
    size: int,
    epochs: int,
    rng: Any,
    parts: int | None = None,
    seq_lens: np.ndarray | None = None,
    shares: int = 1,
) -> Iterator[Array]:
    """Yields the rows of each minibatch: every row once per epoch, shuffled if there is an `rng`.

    A `size` of 0 means the whole batch. With `parts`, an epoch has that many minibatches instead.
    With `seq_lens`, the rows of each sequence stay together. With `shares`, where tower i holds
    every such row from row i on, each minibatch takes as many rows from one as from another.
    """
    size = check_count("sgd_minibatch_size", size, least=0) or count
    if parts is None:
        check_shares(size, count, shares)
        cuts = list(range(size, count, size))
    else:
        groups = np.array_split(np.arange(-(-count // shares)), parts)
        cuts = (shares * np.cumsum([len(group) for group in groups[:-1]], dtype=int)).tolist()
    for _ in range(check_count("num_sgd_iter", epochs)):
        order = _shuffled(count, rng, seq_lens, shares) if cuts and rng else np.arange(count)
        for start, stop in itertools.pairwise([0, *cuts, count]):
            yield order[start:stop]


def _shuffled(count: int, rng: Any, seq_lens: np.ndarray | None, shares: int) -> Array:
    if seq_lens is not None:
        return np.argsort(rng.permutation(len(seq_lens)).repeat(seq_lens), kind="stable")
    if shares == 1:
        return rng.permutation(count)
    order = np.arange(count)
    for share in range(shares):
        rng.shuffle(order[share::shares])
    return order


def check_shares(size: int, count: int, shares: int) -> None:
    """Raises `ConfigError` unless minibatches of `size` rows can take evenly from the shares."""
    if size < count and size % shares:
        raise ConfigError(
            f"With 'shard_batches', 'sgd_minibatch_size' must be a multiple of the {shares} "
            f"towers, not {size}."
        )


def by_share(rows: np.ndarray, shares: int) -> np.ndarray:
    """Returns a minibatch's rows in the order of the towers that hold them."""
    holders = rows % shares
    if np.bincount(holders).tolist() != shard_sizes(len(rows), shares):
        raise ValueError(f"With 'shard_batches', a minibatch must start at a multiple of {shares}.")
    return rows[np.argsort(holders, kind="stable")]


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
        """The column of the whole batch, which `indices` point into. It may have rows to spare.

        With `shard_batches` it is this tower's share.
        """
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
