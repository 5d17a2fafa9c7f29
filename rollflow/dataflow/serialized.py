"""An item's arrays travel from its actor in a shared slot, and the driver reads them in place."""

import pickle
import weakref
from typing import Any, NamedTuple

import numpy as np

from rollflow.core.shared_memory import Address, Attachment, Lease, Slots, aligned

# An item fills its slot until the plan lets go of it. When all are full, Ray carries the next.
_SLOTS_PER_SHARD = 16


class SerializedItem(NamedTuple):
    """Either `item` itself, or how to make it from the slot."""

    size: int
    item: Any = None
    pickled: bytes | None = None
    spans: tuple[tuple[int, int], ...] = ()


class Packer:
    """The actor's side."""

    def __init__(self) -> None:
        self._attachment = Attachment()

    def pack(self, item: Any, address: Address | None) -> SerializedItem:
        from ray import cloudpickle

        buffers: list[pickle.PickleBuffer] = []
        pickled = cloudpickle.dumps(item, protocol=5, buffer_callback=buffers.append)
        arrays = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
        size = sum(aligned(len(array)) for array in arrays)
        if address is None or size > address.size:
            return SerializedItem(size, item)
        slot, spans, start = self._attachment.view(address), [], 0
        for array in arrays:
            slot[start : start + len(array)] = array
            spans.append((start, start + len(array)))
            start += aligned(len(array))
        return SerializedItem(size, None, pickled, tuple(spans))


class Unpacker:
    """The driver's side. It sizes the slots by the items that come."""

    def __init__(self) -> None:
        self._slots: Slots | None = None
        self.is_worthwhile = True

    def lease(self) -> Lease | None:
        return None if self._slots is None else self._slots.lease()

    def abandon(self) -> None:
        """A call that was given up on may yet write to its slot, so none of these is used again."""
        self._slots = None

    def unpack(self, parcel: SerializedItem, lease: Lease | None, least_bytes: float) -> Any:
        if parcel.pickled is not None and lease is not None:
            slot = np.frombuffer(lease.view.data.toreadonly(), np.uint8)  # As Ray's arrays are.
            weakref.finalize(slot, _held_until_now, lease)
            return pickle.loads(parcel.pickled, buffers=[slot[a:b] for a, b in parcel.spans])
        if self._slots is None and parcel.size < least_bytes:
            self.is_worthwhile = False
        elif self._slots is None or parcel.size > self._slots.size:
            self._slots = Slots(_SLOTS_PER_SHARD, parcel.size * 3 // 2)
        return parcel.item


def _held_until_now(lease: Lease) -> None:
    """A finalizer keeps its arguments alive, and so the slot full, while any array views it."""
