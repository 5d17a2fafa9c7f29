"""Finding the other rows of a stored row's episode."""

import bisect
from array import array
from typing import NamedTuple

import numpy as np

from rollflow.batches.replay.rows import Rows


class Place(NamedTuple):
    """Where a row is in its episode."""

    serials: "array[int]"
    """The episode's rows in order, as far as they follow one another in the buffer."""
    first: int
    """The index of the oldest that has not been replaced."""
    at: int


class Episodes:
    """An index of the links between `rows`. It is derived from them, so it is never saved."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self._episodes = np.empty(rows.capacity, object)
        self._places = np.zeros(rows.capacity, np.int64)
        self._indexed = np.full(rows.capacity, -1)
        """The serial number that each slot had when it was indexed."""
        self._seen = 0
        self._open_ends: list[int] = []

    def place_of(self, serial: int) -> Place:
        if self._seen != self.rows.added:
            self._catch_up()
        serials = self._episodes[slot := serial % self.rows.capacity]
        return Place(
            serials, bisect.bisect_left(serials, self.rows.oldest), self._places.item(slot)
        )

    def _catch_up(self) -> None:
        rows = self.rows
        for slot in (last % rows.capacity for last in self._open_ends if last >= rows.oldest):
            self._extend(self._episodes[slot], rows.following.item(slot))
        for serial in range(max(self._seen, rows.oldest), rows.added):
            if self._indexed[serial % rows.capacity] != serial:
                self._extend(array("q"), serial)
        self._seen, self._open_ends = rows.added, list(rows.open_ends.values())

    def _extend(self, serials: "array[int]", serial: int) -> None:
        capacity = self.rows.capacity
        while serial >= 0:
            if len(serials) > 2 * capacity:  # An endless episode would fill the memory.
                serials = self._without_replaced(serials)
            slot = serial % capacity
            self._episodes[slot], self._places[slot] = serials, len(serials)
            self._indexed[slot] = serial
            serials.append(serial)
            serial = self.rows.following.item(slot)

    def _without_replaced(self, serials: "array[int]") -> "array[int]":
        del serials[: bisect.bisect_left(serials, self.rows.oldest)]
        self._places[np.array(serials) % self.rows.capacity] = np.arange(len(serials))
        return serials
