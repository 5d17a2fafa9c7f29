"""Preallocated slots that processes on one machine can both map.

One process owns them and decides who may use each; that travels in Ray calls. So there is no lock
for a killed process to hold. The memory has no name, and the kernel frees it with its last user.
"""

import mmap
import os
import uuid
import weakref
from typing import NamedTuple

import numpy as np

ALIGNMENT = 64


def is_supported() -> bool:
    return hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd")


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Address(NamedTuple):
    """What another process needs to find one slot."""

    path: str
    name: str
    offset: int
    size: int


class Lease:
    """The use of one slot. It is free again once nothing refers to this."""

    def __init__(self, address: Address, view: np.ndarray) -> None:
        self.address = address
        self.view = view


class Slots:
    """`count` slots of `size` bytes. Memory is committed only when it is written."""

    def __init__(self, count: int, size: int) -> None:
        self.size = aligned(max(size, 1))
        self._name = f"rollflow-{uuid.uuid4().hex}"
        file = os.memfd_create(self._name)
        weakref.finalize(self, os.close, file)
        os.ftruncate(file, count * self.size)
        self._memory = mmap.mmap(file, count * self.size)
        self._path = f"/proc/{os.getpid()}/fd/{file}"
        # Appending and popping are atomic, so a lease may end on any thread.
        self.free = list(reversed(range(count)))

    def lease(self) -> Lease | None:
        """Returns the slot that was freed last, or None if every slot is in use."""
        if not self.free:
            return None
        index = self.free.pop()
        address = Address(self._path, self._name, index * self.size, self.size)
        lease = Lease(address, np.frombuffer(self._memory, np.uint8, self.size, address.offset))
        weakref.finalize(lease, self._take_back, index)
        return lease

    def _take_back(self, index: int) -> None:
        self.free.append(index)


class Attachment:
    """Another process's view of slots. It keeps the latest set mapped."""

    def __init__(self) -> None:
        self._mapped: tuple[str, mmap.mmap] | None = None

    def view(self, address: Address) -> np.ndarray:
        """Returns a slot's bytes. Raises `OSError` if it cannot be reached from here."""
        if self._mapped is None or self._mapped[0] != address.name:
            # In another container the same path is some other process's file.
            if address.name not in os.readlink(address.path):
                raise FileNotFoundError(address.path)
            with open(address.path, "r+b") as file:
                self._mapped = address.name, mmap.mmap(file.fileno(), 0)
        return np.frombuffer(self._mapped[1], np.uint8, address.size, address.offset)
