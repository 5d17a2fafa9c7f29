"""Choosing which stored rows to replay: uniformly, or by priority (Schaul et al. 2016)."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollflow.batches.replay.rows import Rows
from rollflow.batches.replay.sum_tree import SumTree
from rollflow.core.arrays import Array, as_type, to_numpy


def importance_weights(probabilities: Array, beta: float) -> Array:
    """Returns (N·P)^-β divided by its maximum, so `probabilities` may have any scale."""
    return as_type((probabilities.min() / probabilities) ** beta, "float32")


class Uniform:
    """Draws every row with the same probability. Its subclasses keep priorities."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def add(self, lengths: Sequence[int], priorities: np.ndarray | None) -> None:
        """Registers the newest rows, which are segments of these lengths."""

    def draw(self, shares: np.ndarray, beta: float) -> tuple[np.ndarray, np.ndarray]:
        """Returns serial numbers and importance weights, one for each random number in [0, 1)."""
        serials = (shares * len(self._rows)).astype(np.int64) + self._rows.oldest
        return serials, np.ones(len(shares), np.float32)

    def update(self, serials: np.ndarray, priorities: np.ndarray) -> None:
        """Sets these rows' priorities. Rows that have been replaced are skipped."""

    def get_page(self, start: int, stop: int) -> dict[str, Any]:
        """Returns what a checkpoint stores about the rows with these serial numbers."""
        return {}

    def add_page(
        self, page: Mapping[str, Any], rows: slice, span: tuple[int, int], moved: int
    ) -> None:
        """Restores the page's `rows`, which are now the newest.

        Their saved serial numbers lie in `span`, and `moved` is the offset to their new ones.
        """


class Prioritized(Uniform):
    """Draws a row in proportion to `priority ** alpha`. New rows get the largest so far."""

    def __init__(self, rows: Rows, alpha: float) -> None:
        super().__init__(rows)
        self.alpha = alpha
        self.priorities = np.zeros(rows.capacity)
        self.largest = 1.0
        self._tree = SumTree(rows.capacity)

    def add(self, lengths: Sequence[int], priorities: np.ndarray | None) -> None:
        serials = np.arange(self._rows.added - sum(lengths), self._rows.added)
        self._set(serials, self.largest if priorities is None else priorities)

    def draw(self, shares: np.ndarray, beta: float) -> tuple[np.ndarray, np.ndarray]:
        # One from each equal part of the total, which lowers the variance.
        slots = self._tree.find((np.arange(len(shares)) + shares) / len(shares))
        return self._rows.serials_in(slots), importance_weights(self._tree.masses[slots], beta)

    def update(self, serials: np.ndarray, priorities: np.ndarray) -> None:
        serials = np.asarray(to_numpy(serials))
        kept = (serials >= self._rows.oldest) & (serials < self._rows.added)
        if kept.any():
            self._set(serials[kept], priorities[kept])

    def _set(self, serials: np.ndarray, priorities: Any) -> None:
        self.priorities[serials % self._rows.capacity] = priorities
        self.largest = max(self.largest, float(np.max(priorities)))
        self._weigh(serials)

    def _weigh(self, serials: np.ndarray) -> None:
        slots = serials % self._rows.capacity
        self._tree.set(slots, self.priorities[slots] ** self.alpha)

    def _newest(self, rows: slice) -> np.ndarray:
        return np.arange(self._rows.added - (rows.stop - rows.start), self._rows.added)

    def get_page(self, start: int, stop: int) -> dict[str, Any]:
        slots = np.arange(start, stop) % self._rows.capacity
        return {"priorities": self.priorities[slots], "largest": self.largest}

    def add_page(
        self, page: Mapping[str, Any], rows: slice, span: tuple[int, int], moved: int
    ) -> None:
        self.largest = max(self.largest, page.get("largest", 1.0))
        self._set(self._newest(rows), page["priorities"][rows] if page else 1.0)


class PrioritizedByEpisode(Prioritized):
    """Draws an episode by its largest priority, and then one of its rows by its own.

    An episode here is a segment as it was added, so add whole ones.
    """

    def __init__(self, rows: Rows, alpha: float) -> None:
        super().__init__(rows, alpha)
        self._spans = np.zeros((rows.capacity, 2), np.int64)

    def add(self, lengths: Sequence[int], priorities: np.ndarray | None) -> None:
        rows, bounds = self._rows, np.cumsum([self._rows.added - sum(lengths), *lengths])
        spans = np.repeat(np.stack([bounds[:-1], bounds[1:]], 1), lengths, 0)
        self._spans[np.arange(bounds[0], bounds[-1]) % rows.capacity] = spans
        super().add(lengths, priorities)
        self._weigh(np.array([rows.oldest]))  # Its episode may have lost rows.

    def _weigh(self, serials: np.ndarray) -> None:
        starts, stops = np.unique(self._spans[serials % self._rows.capacity], axis=0).T
        starts = np.maximum(starts, self._rows.oldest)
        lengths = stops - starts
        firsts = lengths.cumsum() - lengths
        slots = (np.arange(lengths.sum()) + (starts - firsts).repeat(lengths)) % self._rows.capacity
        masses = self.priorities[slots] ** self.alpha
        scales = np.maximum.reduceat(masses, firsts) / np.add.reduceat(masses, firsts)
        self._tree.set(slots, masses * scales.repeat(lengths))

    def get_page(self, start: int, stop: int) -> dict[str, Any]:
        spans = self._spans[np.arange(start, stop) % self._rows.capacity]
        return {**super().get_page(start, stop), "spans": spans}

    def add_page(
        self, page: Mapping[str, Any], rows: slice, span: tuple[int, int], moved: int
    ) -> None:
        serials = self._newest(rows)
        alone = np.stack([serials, serials + 1], 1)
        spans = page["spans"][rows].clip(*span) + moved if "spans" in page else alone
        self._spans[serials % self._rows.capacity] = spans
        super().add_page(page, rows, span, moved)
