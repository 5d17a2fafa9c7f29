"""How weights travel from the local worker to the others.

`WeightSync.snapshot` packs each policy's weights into one flat buffer, and `WeightSync.send`
picks a route for each worker:

- A worker in this process gets a plain call.
- An actor on this node reads a large snapshot from shared memory.
- Any other actor gets it through Ray, with one `ray.put` for all of them if it is large.

For an actor it is a message, which travels with the next request for a fragment.
On an actor, `PolicyHolder.receive_weights` takes what arrives.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from rollflow.core.errors import describe
from rollflow.core.ray_runtime import is_actor
from rollflow.core.shared_memory import ALIGNMENT, Address, Attachment, Lease, Slots
from rollflow.dataflow.links import link_of
from rollflow.dataflow.messages import Message
from rollflow.dataflow.waiting import finished_refs

_SHARED_MEMORY_SLOTS = 64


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
        arrays = list(map(np.asarray, weights.values()))
        types = tuple(map(attrgetter("dtype"), arrays))
        layout = _layout(tuple(weights), types, tuple(map(attrgetter("shape"), arrays)))
        if layout is None:
            name = next(n for n, dtype in zip(weights, types, strict=True) if dtype.hasobject)
            raise TypeError(f"The weight {name!r} is no array, but {describe(weights[name])}.")
        if types and types.count(types[0]) == len(types):
            return cls(version, layout, np.concatenate(arrays, None, dtype=types[0]).view(np.uint8))
        data = [array.ravel().view(np.uint8) for array in arrays]
        return cls(version, layout, np.concatenate([np.empty(0, np.uint8), *data]))

    def unpacked(self) -> dict[str, np.ndarray]:
        """Returns the arrays as views of a copy, since what Ray delivers is read-only."""
        buffer, weights, start = self.buffer.copy(), {}, 0
        for name, dtype, shape in self.layout:
            weights[name] = np.ndarray(shape, dtype, buffer, start)
            start += weights[name].nbytes
        return weights


@lru_cache
def _layout(names: tuple[str, ...], types: tuple[np.dtype, ...], shapes: tuple[Any, ...]) -> Any:
    if any(dtype.hasobject for dtype in types):
        return None
    return tuple(zip(names, (dtype.str for dtype in types), shapes, strict=True))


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
        self.key = "weights", *((name, packed.version is None) for name, packed in weights.items())
        """A later snapshot with this key leaves nothing of this one."""
        self.in_shared_memory: Message | None = None

    @cached_property
    def through_ray(self) -> Message:
        return Message("receive_weights", self.weights, size=self.size)


class WeightSync:
    """Takes snapshots of the local worker's weights, and sends them to other workers.

    It keeps no `WorkerLink`, because each link refers to it in order to restart its worker.
    """

    def __init__(self, local_worker: Any) -> None:
        self._local = local_worker
        self._last_sent: dict[Any, int] = {}
        self._slots: Slots | None = None
        self._readers: dict[Any, list[Lease]] = {}
        """The calls that may still be reading a slot. Each keeps it from being reused."""

    def snapshot(self, policies: Collection[str] | None = None) -> Snapshot:
        """Returns the current weights of these policies, or of all."""
        return Snapshot(self._local.packed_weights(policies))

    def send(
        self, snapshot: Snapshot, to: Sequence[Any], global_vars: Mapping[str, Any] | None = None
    ) -> None:
        """Sends without waiting. Skips a worker that is down or has had a later snapshot."""
        sent = []
        for worker in (worker for one in to for worker in link_of(one).recipients(one)):
            link = link_of(worker)
            if worker is self._local or not link.is_up():
                continue
            if snapshot.number < self._last_sent.get(worker, 0):
                continue
            self._last_sent[worker] = snapshot.number
            if not is_actor(worker):
                worker.set_weights(snapshot.weights, global_vars)
                continue
            sent.append((worker, link))
            if snapshot.weights:
                shared = snapshot.size > link.least_shared_bytes() and self._share(snapshot)
                link.post(worker, shared or snapshot.through_ray, snapshot.key)
        if global_vars is not None and sent:
            size = 0 if {*map(type, global_vars.values())} <= {int, float} else None
            message = Message("set_global_vars", dict(global_vars), size=size)
            for worker, link in sent:
                link.post(worker, message, "global_vars")

    def close(self) -> None:
        """Frees the shared memory."""
        self._slots = None
        self._readers.clear()

    def _share(self, snapshot: Snapshot) -> Message | None:
        """Puts a snapshot in shared memory. Returns None if every slot is still being read."""
        if snapshot.in_shared_memory is None:
            for call in finished_refs(list(self._readers)):
                del self._readers[call]
            if self._slots is None or ALIGNMENT + snapshot.size > self._slots.size:
                self._slots = Slots(_SHARED_MEMORY_SLOTS, ALIGNMENT + snapshot.size)
            if lease := self._slots.lease():
                snapshot.in_shared_memory = Message(
                    "receive_weights",
                    SharedWeights.write(snapshot, lease),
                    on_sent=lambda call: self._readers.setdefault(call, []).append(lease),
                )
        return snapshot.in_shared_memory
