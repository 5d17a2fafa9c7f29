"""How weights travel: one flat buffer per policy, with its version."""

import itertools
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rollflow.core.errors import describe
from rollflow.core.shared_memory import ALIGNMENT, Address, Attachment, Lease, Slots

_SNAPSHOTS_AT_ONCE = 8


class PackedWeights(NamedTuple):
    version: int
    layout: tuple[tuple[str, str, tuple[int, ...]], ...]
    """The name, type and shape of each array."""
    buffer: np.ndarray

    @classmethod
    def of(cls, weights: Mapping[str, np.ndarray], version: int) -> "PackedWeights":
        if not isinstance(weights, Mapping):
            raise TypeError(f"get_weights must map names to arrays, not give {describe(weights)}.")
        arrays = {name: np.asarray(value) for name, value in weights.items()}
        for name, array in arrays.items():
            if array.dtype.hasobject:
                raise TypeError(f"The weight {name!r} is no array, but {describe(weights[name])}.")
        layout = tuple((name, array.dtype.str, array.shape) for name, array in arrays.items())
        data = [array.ravel().view(np.uint8) for array in arrays.values()]
        return cls(version, layout, np.concatenate([np.empty(0, np.uint8), *data]))

    def unpacked(self) -> dict[str, np.ndarray]:
        """Views of a private copy, since what Ray delivers is read-only."""
        buffer, weights, start = self.buffer.copy(), {}, 0
        for name, dtype, shape in self.layout:
            weights[name] = np.ndarray(shape, dtype, buffer, start)
            start += weights[name].nbytes
        return weights


class SharedWeights(NamedTuple):
    """Where a snapshot lies in shared memory. The slot starts with `stamp` while it does."""

    address: Address
    stamp: int
    parts: dict[str, tuple[int, Any, int, int]]
    """Each policy's version, layout, and the start and end of its buffer."""


class WeightsReader:
    def __init__(self) -> None:
        self._attachment = Attachment()

    def read(self, shared: SharedWeights) -> dict[str, PackedWeights]:
        slot = self._attachment.view(shared.address)
        weights = {
            name: PackedWeights(version, layout, slot[start:end].copy())
            for name, (version, layout, start, end) in shared.parts.items()
        }
        if slot[:8].view(np.int64)[0] != shared.stamp:
            raise RuntimeError("The weights' slot was reused while they were being read.")
        return weights


class Snapshot:
    """One version of some policies' weights, readied for travel at most once for each route."""

    _numbers = itertools.count(1)

    def __init__(self, weights: dict[str, PackedWeights]) -> None:
        self.number = next(self._numbers)
        self.weights = weights
        self.size = sum(packed.buffer.nbytes for packed in weights.values())
        self.shared: tuple[SharedWeights, Lease] | None = None

    @cached_property
    def stored(self) -> Any:
        import ray

        return ray.put(self.weights)


class WeightsBuffer:
    """Snapshots in shared memory. A slot is written again only when all its readers are done."""

    def __init__(self) -> None:
        self._slots: Slots | None = None
        self._stamps = itertools.count(1)
        self._readers: dict[Any, Lease] = {}

    def share(self, snapshot: Snapshot) -> SharedWeights | None:
        """None if every slot is still being read."""
        if snapshot.shared is None and (lease := self._lease(ALIGNMENT + snapshot.size)):
            stamp, parts, start = next(self._stamps), {}, ALIGNMENT
            lease.view[:8].view(np.int64)[0] = stamp
            for name, (version, layout, buffer) in snapshot.weights.items():
                lease.view[start : start + len(buffer)] = buffer
                parts[name] = version, layout, start, start + len(buffer)
                start += len(buffer)
            snapshot.shared = SharedWeights(lease.address, stamp, parts), lease
        return snapshot.shared[0] if snapshot.shared else None

    def is_read_by(self, snapshot: Snapshot, call: Any) -> None:
        if snapshot.shared is not None:
            self._readers[call] = snapshot.shared[1]

    def _lease(self, size: int) -> Lease | None:
        import ray

        if calls := list(self._readers):
            _, unfinished = ray.wait(calls, num_returns=len(calls), timeout=0)
            self._readers = {call: self._readers[call] for call in unfinished}
        if self._slots is None or size > self._slots.size:
            self._slots = Slots(_SNAPSHOTS_AT_ONCE, size)
        return self._slots.lease()
