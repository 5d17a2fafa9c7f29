"""Sending an item's arrays through shared memory, where the driver reads them in place."""

import pickle
import weakref
from typing import Any, NamedTuple

import numpy as np

from rollflow.core.shared_memory import Address, Attachment, Lease, Slots, aligned

# An item fills its slot until the plan lets go of it. When all are full, Ray carries the next.
_SLOTS_PER_SHARD = 16


class SerializedItem(NamedTuple):
    """An item itself, or its pickle and where in the slot the pickle's buffers lie."""

    size: int
    item: Any = None
    pickled: bytes | None = None
    spans: tuple[tuple[int, int], ...] = ()


def pack(item: Any, address: Address | None, attachment: Attachment) -> SerializedItem:
    """Writes the item's arrays into the slot at `address`, if there is one and they fit."""
    from ray import cloudpickle

    buffers: list[pickle.PickleBuffer] = []
    pickled = cloudpickle.dumps(item, protocol=5, buffer_callback=buffers.append)
    arrays = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
    size = sum(aligned(len(array)) for array in arrays)
    if address is None or size > address.size:
        return SerializedItem(size, item)
    slot, spans, start = attachment.view(address), [], 0
    for array in arrays:
        slot[start : start + len(array)] = array
        spans.append((start, start + len(array)))
        start += aligned(len(array))
    return SerializedItem(size, None, pickled, tuple(spans))


class Unpacker:
    """Reads one shard's items on the driver, and sizes its slots to fit them."""

    def __init__(self) -> None:
        self._slots: Slots | None = None
        self.is_worthwhile = True

    def lease(self) -> Lease | None:
        """Returns a free slot for the next item, if there is one."""
        return None if self._slots is None else self._slots.lease()

    def abandon(self) -> None:
        """Stops using the current slots, because an abandoned call may yet write to one."""
        self._slots = None

    def unpack(self, packed: SerializedItem, lease: Lease | None, least_bytes: float) -> Any:
        """Returns the item. A first one below `least_bytes` turns shared memory off."""
        if packed.pickled is not None and lease is not None:
            slot = np.frombuffer(lease.view.data.toreadonly(), np.uint8)  # As Ray's arrays are.
            weakref.finalize(slot, _keep_leased, lease)
            return pickle.loads(packed.pickled, buffers=[slot[a:b] for a, b in packed.spans])
        if self._slots is None and packed.size < least_bytes:
            self.is_worthwhile = False
        elif self._slots is None or packed.size > self._slots.size:
            self._slots = Slots(_SLOTS_PER_SHARD, packed.size * 3 // 2)
        return packed.item


def _keep_leased(lease: Lease) -> None:
    """Does nothing. As a finalizer it keeps `lease` alive while any array views the slot."""
