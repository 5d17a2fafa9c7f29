"""Sending an item's arrays as bytes or through shared memory, to be read in place."""

import functools
import io
import pickle
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rollflow.core.shared_memory import Address, Attachment, Lease, Slots, aligned

# Up to here Ray sends data within the call. Beyond it, shared memory beats Ray's object store.
LARGEST_INLINE_BYTES = 100_000
# An item fills its slot until the plan lets go of it. When all are full, Ray carries the next.
_SLOTS_PER_SHARD = 16


class _NeedsRay(Exception):
    pass


@functools.cache
def _pickler_class() -> Any:
    import ray
    from ray import cloudpickle

    class Pickler(cloudpickle.CloudPickler):
        def reducer_override(self, value: Any) -> Any:
            is_numeric = type(value) is np.ndarray and value.dtype.kind in "biuf"
            if is_numeric and value.size and value.flags.c_contiguous:
                # This unpickles several times as fast as NumPy's own way.
                return np.ndarray, (value.shape, value.dtype.str, pickle.PickleBuffer(value))
            if value is np.ndarray:
                return NotImplemented
            if isinstance(value, ray.ObjectRef | ray.actor.ActorHandle):
                raise _NeedsRay
            return super().reducer_override(value)

    return Pickler


def pickled_plainly(value: Any, on_buffer: Callable[[Any], Any] | None = None) -> bytes | None:
    """Returns a pickle, or None for a value with refs or handles, whose uses Ray has to count."""
    file = io.BytesIO()
    try:
        _pickler_class()(file, protocol=5, buffer_callback=on_buffer).dump(value)
    except _NeedsRay:
        return None
    return file.getvalue()


class Unpacked(NamedTuple):
    """An item that Ray is to serialize, and the size of its arrays."""

    item: Any
    size: int


def pack(item: Any, address: Address | None, attachment: Attachment) -> bytes | Unpacked:
    """Returns an item as bytes. Its arrays go into the slot at `address`, if they fit there."""
    buffers: list[pickle.PickleBuffer] = []
    if (pickled := pickled_plainly(item, buffers.append)) is None:
        return Unpacked(item, 0)
    arrays = [buffer.raw() for buffer in buffers]
    size = sum(aligned(len(array)) for array in arrays)
    is_shared = address is not None and size <= address.size
    if not is_shared and size > LARGEST_INLINE_BYTES:
        return Unpacked(item, size)
    memory = memoryview(attachment.view(address).data if address and is_shared else bytearray(size))
    spans, start = [], 0
    for array in arrays:
        memory[start : start + len(array)] = array
        spans.append((start, start + len(array)))
        start += aligned(len(array))
    return pickle.dumps((pickled, spans, size, None if is_shared else bytes(memory)))


class Unpacker:
    """Reads one shard's items on the driver, and sizes its slots to fit them."""

    def __init__(self) -> None:
        self._slots: Slots | None = None

    def lease(self) -> Lease | None:
        """Returns a free slot for the next item, if there is one."""
        return None if self._slots is None else self._slots.lease()

    def abandon(self) -> None:
        """Stops using the current slots, because an abandoned call may yet write to one."""
        self._slots = None

    def unpack(self, packed: bytes | Unpacked, lease: Lease | None, least_bytes: float) -> Any:
        """Returns the item, with read-only arrays. From `least_bytes` on, later ones get slots."""
        if isinstance(packed, Unpacked):
            self._make_room(packed.size, least_bytes)
            return packed.item
        pickled, spans, size, inline = pickle.loads(packed)
        if inline is None and lease is not None:
            memory: Any = np.frombuffer(lease.view.data.toreadonly(), np.uint8)
            weakref.finalize(memory, _keep_leased, lease)
        else:
            memory = memoryview(inline)
            self._make_room(size, least_bytes)
        return pickle.loads(pickled, buffers=[memory[start:stop] for start, stop in spans])

    def _make_room(self, size: int, least_bytes: float) -> None:
        if size >= least_bytes and (self._slots is None or size > self._slots.size):
            self._slots = Slots(_SLOTS_PER_SHARD, size * 3 // 2)


def _keep_leased(lease: Lease) -> None:
    """Does nothing. As a finalizer it keeps `lease` alive while any array views the slot."""
