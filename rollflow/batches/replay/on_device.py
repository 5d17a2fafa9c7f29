"""Replay of batches of tensors, on their device, without making the host wait."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollflow.batches.replay.priorities import Prioritized, Uniform, importance_weights
from rollflow.batches.replay.rows import NOT_KEPT, Rows
from rollflow.batches.sample_batch import SampleBatch
from rollflow.core.arrays import Array, like, namespace, to_device, to_numpy
from rollflow.core.nests import Nest, leaves, map_leaves

_LINKED_BY = SampleBatch.EPS_ID, SampleBatch.DONES, SampleBatch.OBS, SampleBatch.NEXT_OBS


def suits_whole_rows(batch: SampleBatch) -> bool:
    """Whether the batch holds only numbers, and says which of its rows follow which."""
    has_objects = any(isinstance(x, np.ndarray) and x.dtype.hasobject for x in batch.values())
    return not has_objects and all(name in batch for name in _LINKED_BY)


class WholeRows(Rows):
    """A ring whose rows each hold both their observations, so that a batch is added in one go.

    Its columns are on a device or, from a restore until the next batch of tensors, in NumPy. Any
    row of the latest batch may be continued, so `open_ends` holds just the first of those.
    """

    @classmethod
    def copy_of(cls, rows: Rows, device: Any) -> "WholeRows":
        """Returns a ring with the same rows, on `device`."""
        copy, serials = cls(rows.capacity), np.arange(rows.oldest, rows.added)
        copy.device, copy.following = device, to_device(np.zeros(rows.capacity, np.int64), device)
        copy.added = copy.oldest = rows.oldest
        if len(rows):
            slots = copy._append(rows.read(serials, 1, 1.0))
            copy.following[slots] = like(rows.following[serials % rows.capacity], slots)
            copy.open_ends = rows.open_ends
        return copy

    def add(self, batch: SampleBatch) -> list[int]:
        names = [*(name for name in batch if name not in NOT_KEPT), SampleBatch.NEXT_OBS]
        first = self.added
        self._append({name: batch[name] for name in names})
        self._link(max(min(self.open_ends.values(), default=first), self.oldest))
        self.open_ends = {(): first}
        return [batch.count]

    def serials_from(self, start: int, stop: int) -> Array:
        return namespace(self.following).arange(start, stop, device=self.device)

    def _append(self, columns: Mapping[str, Nest]) -> Array:
        """Writes the rows after the newest, and returns their slots."""
        given, xp = (
            map_leaves(lambda x: like(x, self.following), columns),
            namespace(self.following),
        )
        self.columns = self.columns or map_leaves(
            lambda x: xp.zeros((self.capacity, *x.shape[1:]), dtype=x.dtype, device=x.device), given
        )
        self._check_names(given)
        pairs = list(zip(leaves(self.columns), leaves(given), strict=True))
        for own, new in pairs:
            if (own.dtype, own.shape[1:]) != (new.dtype, new.shape[1:]):
                raise ValueError(
                    f"The replay buffer holds a column of {own.dtype}{list(own.shape[1:])}, so "
                    f"{new.dtype}{list(new.shape[1:])} does not fit."
                )
        slots = self.serials_from(self.added, self.added + len(pairs[0][1])) % self.capacity
        for own, new in pairs:
            own[slots] = new
        self.added += len(slots)
        self.oldest = max(self.oldest, self.added - self.capacity)
        return slots

    def _link(self, start: int) -> None:
        """Links each row from serial `start` on to its episode's next, if that continues it."""
        xp, serials = namespace(self.following), self.serials_from(start, self.added)
        ids, dones, obs, next_obs = (self.columns[name] for name in _LINKED_BY)
        serials = serials[xp.argsort(ids[serials % self.capacity], stable=True)]
        slots = serials % self.capacity
        later = xp.roll(slots, -1)
        goes_on = (ids[slots] == ids[later]) & ~dones[slots]
        for before, after in zip(leaves(next_obs), leaves(obs), strict=True):
            goes_on &= (before[slots] == after[later]).reshape(len(slots), -1).all(1)
        goes_on[-1:] = False
        self.following[slots] = xp.where(goes_on, xp.roll(serials, -1), -1)

    def read(self, serials: Array, n_step: int, gamma: float) -> dict[str, Nest]:
        return super().read(like(serials, self.following), n_step, gamma)

    def get_page(self, start: int, stop: int) -> dict[str, Any]:
        page = super().get_page(start, stop)
        return page | map_leaves(to_numpy, {key: page[key] for key in ("columns", "following")})


class PrioritizedOnDevice(Uniform):
    """Draws as `Prioritized` does, by a running sum, which a GPU is quicker at than at a tree."""

    _rows: WholeRows

    def __init__(self, rows: WholeRows, before: Prioritized) -> None:
        super().__init__(rows)
        self._alpha = before.alpha
        self._priorities = to_device(before.priorities, rows.device)
        self._largest = to_device(np.float64(before.largest), rows.device)

    def add(self, lengths: Sequence[int], priorities: Array | None) -> None:
        serials = self._rows.serials_from(self._rows.added - sum(lengths), self._rows.added)
        self._priorities[serials % self._rows.capacity] = self._largest
        if priorities is not None:
            self.update(serials, priorities)

    def draw(self, shares: np.ndarray, beta: float) -> tuple[Array, Array]:
        rows, xp = self._rows, namespace(self._priorities)
        first = rows.oldest if len(rows) < rows.capacity else 0
        slots = rows.serials_from(first, first + len(rows)) % rows.capacity
        masses = self._priorities[slots] ** self._alpha
        ends, spread = masses.cumsum(0), (np.arange(len(shares)) + shares) / len(shares)
        found = xp.searchsorted(ends, like(spread, ends) * ends[-1], right=True)
        found = found.clamp(max=len(rows) - 1)
        return rows.serials_in(slots[found]), importance_weights(masses[found], beta)

    def update(self, serials: Array, priorities: Array) -> None:
        """Also skips a priority that is not finite. The learner reports that."""
        rows, xp = self._rows, namespace(self._priorities)
        serials, priorities = (like(array, self._priorities) for array in (serials, priorities))
        is_kept = (serials >= rows.oldest) & (serials < rows.added) & priorities.isfinite()
        slots = serials % rows.capacity
        self._priorities[slots] = new = xp.where(is_kept, priorities, self._priorities[slots])
        self._largest = xp.maximum(self._largest, new.max())

    def get_page(self, start: int, stop: int) -> dict[str, Any]:
        slots = self._rows.serials_from(start, stop) % self._rows.capacity
        return {"priorities": to_numpy(self._priorities[slots]), "largest": float(self._largest)}
