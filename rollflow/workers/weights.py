"""How weights travel from the local worker to the others.

`WeightSync.snapshot` packs each policy's weights into one flat buffer, and `WeightSync.send`
picks a route for each worker:

- A worker in this process gets a plain call.
- An actor on this node reads a large snapshot from shared memory.
- Any other actor gets it through Ray, with one `ray.put` for all of them if it is large.

On an actor, `PolicyHolder.receive_weights` takes what arrives.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollflow.core.errors import describe
from rollflow.core.ray_runtime import is_actor
from rollflow.core.shared_memory import ALIGNMENT, Address, Attachment, Lease, Slots
from rollflow.dataflow.links import link_of
from rollflow.workers.calls import finished_refs

# Up to here Ray sends data within the call. Beyond it, shared memory beats Ray's object store.
LARGEST_INLINE_BYTES = 100_000
_SHARED_MEMORY_SLOTS = 8


class PackedWeights(NamedTuple):
    """One policy's weights as a single buffer of bytes."""

    version: int | None
    """The policy's `weights_version`. None marks running statistics without the other weights."""
    layout: tuple[tuple[str, str, tuple[int, ...]], ...]
    """The name, type and shape of each array."""
    buffer: np.ndarray

    @classmethod
    def of(cls, weights: Mapping[str, np.ndarray], version: int | None) -> "PackedWeights":
        """Packs a copy of the arrays. Raises `TypeError` for anything that is not one."""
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
        """Returns the arrays as views of a copy, since what Ray delivers is read-only."""
        buffer, weights, start = self.buffer.copy(), {}, 0
        for name, dtype, shape in self.layout:
            weights[name] = np.ndarray(shape, dtype, buffer, start)
            start += weights[name].nbytes
        return weights


class SharedWeights(NamedTuple):
    """Where a snapshot lies in shared memory. Its slot starts with `stamp` until it is reused."""

    address: Address
    stamp: int
    parts: dict[str, tuple[int | None, Any, slice]]
    """Each policy's version, layout and place in the slot."""

    @classmethod
    def write(cls, snapshot: "Snapshot", lease: Lease) -> "SharedWeights":
        """Copies a snapshot into the leased slot."""
        lease.view[:8].view(np.int64)[0] = snapshot.number
        parts, start = {}, ALIGNMENT
        for name, (version, layout, buffer) in snapshot.weights.items():
            place = slice(start, start + len(buffer))
            lease.view[place] = buffer
            parts[name], start = (version, layout, place), place.stop
        return cls(lease.address, snapshot.number, parts)

    def read(self, attachment: Attachment) -> dict[str, PackedWeights]:
        """Copies the snapshot out of its slot. Raises if the slot has been reused."""
        slot = attachment.view(self.address)
        weights = {
            name: PackedWeights(version, layout, slot[place].copy())
            for name, (version, layout, place) in self.parts.items()
        }
        if slot[:8].view(np.int64)[0] != self.stamp:
            raise RuntimeError("The weights' slot was reused while they were being read.")
        return weights


class Snapshot:
    """Some policies' weights at one moment. It is copied at most once for each transport."""

    _numbers = itertools.count(1)

    def __init__(self, weights: dict[str, PackedWeights]) -> None:
        self.number = next(self._numbers)
        self.weights = weights
        self.size = sum(packed.buffer.nbytes for packed in weights.values())
        self.object_ref: Any = None
        self.shared: tuple[SharedWeights, Lease] | None = None


class WeightSync:
    """Takes snapshots of the local worker's weights, and sends them to other workers.

    It keeps no `WorkerLink`, because each link refers to it in order to restart its worker.
    """

    def __init__(self, local_worker: Any) -> None:
        self._local = local_worker
        self._last_sent: dict[Any, int] = {}
        self._slots: Slots | None = None
        self._readers: dict[Any, Lease] = {}
        """The calls that may still be reading a slot. Each keeps it from being reused."""

    def snapshot(self, policies: Collection[str] | None = None) -> Snapshot:
        """Returns the current weights of these policies, or of all."""
        return Snapshot(self._local.packed_weights(policies))

    def send(
        self, snapshot: Snapshot, to: Sequence[Any], global_vars: Mapping[str, Any] | None = None
    ) -> None:
        """Sends without waiting. Skips a worker that is down or has had a later snapshot."""
        for worker in to:
            link = link_of(worker)
            if worker is self._local or not link.is_up():
                continue
            if snapshot.number < self._last_sent.get(worker, 0):
                continue
            self._last_sent[worker] = snapshot.number
            if not is_actor(worker):
                worker.set_weights(snapshot.weights, global_vars)
            elif snapshot.size > link.least_shared_bytes() and (slot := self._share(snapshot)):
                shared, lease = slot
                self._readers[worker.receive_weights.remote(shared, global_vars)] = lease
            else:
                worker.receive_weights.remote(_for_ray(snapshot), global_vars)

    def close(self) -> None:
        """Frees the shared memory."""
        self._slots, self._readers = None, {}

    def _share(self, snapshot: Snapshot) -> tuple[SharedWeights, Lease] | None:
        """Puts a snapshot in shared memory. Returns None if every slot is still being read."""
        if snapshot.shared is None:
            for call in finished_refs(list(self._readers)):
                del self._readers[call]
            if self._slots is None or ALIGNMENT + snapshot.size > self._slots.size:
                self._slots = Slots(_SHARED_MEMORY_SLOTS, ALIGNMENT + snapshot.size)
            if lease := self._slots.lease():
                snapshot.shared = SharedWeights.write(snapshot, lease), lease
        return snapshot.shared


def _for_ray(snapshot: Snapshot) -> Any:
    """Returns a small snapshot's weights, or a reference to a large one's in the object store."""
    if snapshot.size <= LARGEST_INLINE_BYTES:
        return snapshot.weights
    if snapshot.object_ref is None:
        import ray

        snapshot.object_ref = ray.put(snapshot.weights)
    return snapshot.object_ref
