"""A ring buffer of one policy's rows.

A row's serial number counts the rows added before it, and is never reused. Its slot is its place in
the ring.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollflow.batches.columns import take_rows
from rollflow.batches.replay.frames import (
    ROOM_TO_SPARE,
    Frames,
    frame_bytes,
    possible_stack_axes,
    stack_axis,
)
from rollflow.batches.returns import n_step_columns
from rollflow.batches.sample_batch import SampleBatch
from rollflow.core.arrays import namespace
from rollflow.core.memory import check_fits_in_memory
from rollflow.core.nests import Nest, leaves, map_leaves, with_leaves

PRIORITIES = "priorities"

_OBSERVATIONS = (SampleBatch.OBS, SampleBatch.NEXT_OBS)
NOT_KEPT = (SampleBatch.SEGMENT_END, SampleBatch.SEQ_LENS, SampleBatch.STATE_OUT, PRIORITIES)
_BYTES_OF_BOOKKEEPING = 64
_ROWS_LOOKED_AT = 64


def check_replay_fits(capacity: int, bytes_per_row: float) -> None:
    """Raises if a replay buffer of `capacity` rows cannot fit in memory."""
    check_fits_in_memory(
        int(capacity * (bytes_per_row + _BYTES_OF_BOOKKEEPING)),
        f"A replay buffer of {capacity:,} rows",
        lambda share: f"Lower 'buffer_size' to {int(0.8 * share * capacity):,} or less.",
    )


def least_observation_bytes(spaces: Sequence[Any]) -> float:
    """Returns a lower bound on the bytes per row of observations in these leaf spaces.

    Any axis that may be a frame stack is assumed to be one.
    """
    return ROOM_TO_SPARE * sum(
        min(frame_bytes(s.shape, s.dtype, axis) for axis in (None, *possible_stack_axes(s.shape)))
        for s in spaces
    )


class Rows:
    """A ring of columns. Each row links to its episode's next row, even across batches."""

    device: Any = None
    """Where the columns are, if they are tensors."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.added = self.oldest = 0
        self.columns: dict[str, Nest] = {}
        self._nest: Nest = None
        self._frames: list[Frames] = []
        self._places: list[np.ndarray] = []
        """For each of `_frames`, [slots, 2, depth]: where `obs` and `new_obs` are."""
        self.following = np.zeros(0, np.int64)
        self.open_ends: dict[Any, int] = {}

    def __len__(self) -> int:
        return self.added - self.oldest

    @property
    def nbytes(self) -> int:
        parts = [*leaves(self.columns), *self._frames, *self._places, self.following]
        return sum(part.nbytes for part in parts)

    def add(self, batch: SampleBatch) -> list[int]:
        """Stores a batch of at most `capacity` rows, and returns the lengths of its segments."""
        chained = SampleBatch.OBS in batch and SampleBatch.NEXT_OBS in batch
        left_out = (*NOT_KEPT, *_OBSERVATIONS) if chained else NOT_KEPT
        plain = {name: column for name, column in batch.items() if name not in left_out}
        obs = leaves(batch[SampleBatch.OBS]) if chained else []
        if not self.added:
            self._allocate(batch, plain, obs)
        self._check_fits(plain, obs)
        ends = _segment_ends(batch, obs)
        finals = leaves(batch.next_obs_at(ends)) if chained else []
        start, lengths = 0, []
        for number, last in enumerate(ends.tolist()):
            chains = [
                np.concatenate([leaf[start : last + 1], final[number : number + 1]])
                for leaf, final in zip(obs, finals, strict=True)
            ]
            self._add_segment(plain, start, last + 1, chains)
            lengths.append(last + 1 - start)
            start = last + 1
        return lengths

    def _allocate(self, batch: SampleBatch, plain: Mapping[str, Nest], obs: list[Any]) -> None:
        first = np.arange(min(batch.count, _ROWS_LOOKED_AT))
        after = leaves(batch.next_obs_at(first)) if obs else []
        kinds = [
            (leaf.shape[1:], leaf.dtype, stack_axis(leaf[first], following))
            for leaf, following in zip(obs, after, strict=True)
        ]
        of_frames = ROOM_TO_SPARE * sum(frame_bytes(*kind) for kind in kinds)
        check_replay_fits(self.capacity, of_frames + sum(x[:1].nbytes for x in leaves(plain)))
        self._nest = map_leaves(lambda _: 0, batch[SampleBatch.OBS]) if obs else None
        self._make_room(plain, [Frames(*kind, self.capacity) for kind in kinds])

    def _make_room(self, like: Mapping[str, Nest], frames: list[Frames]) -> None:
        size = self.capacity
        self.columns = map_leaves(lambda x: np.zeros((size, *x.shape[1:]), x.dtype), dict(like))
        self._frames = frames
        self._places = [np.zeros((size, 2, one.depth), np.int64) for one in frames]
        self.following = np.zeros(size, np.int64)

    def _check_names(self, plain: Mapping[str, Nest]) -> None:
        if plain.keys() != self.columns.keys():
            raise ValueError(
                "A replay buffer keeps the columns of its first batch, but only one of that and "
                f"this has {sorted(plain.keys() ^ self.columns.keys())}. If it was restored from "
                "a checkpoint, sample with that run's policy class and 'extra_columns'."
            )

    def _check_fits(self, plain: Mapping[str, Nest], obs: list[Any]) -> None:
        self._check_names(plain)
        if (given := [x.shape[1:] for x in obs]) != (kept := [x.shape for x in self._frames]):
            raise ValueError(f"The replay buffer holds observations of shape {kept}, not {given}.")
        for name, column in self.columns.items():
            new = plain[name]
            is_alike = type(new) is type(column) is np.ndarray and new.dtype is column.dtype
            if not (is_alike and new.shape[1:] == column.shape[1:]):
                self.columns[name] = map_leaves(functools.partial(_widened, name), column, new)

    def _add_segment(
        self, plain: Mapping[str, Nest], start: int, stop: int, chains: list[np.ndarray]
    ) -> None:
        episode = _episode_of(plain, start)
        before = self._continued(self.open_ends.pop(episode, -1), chains)
        serials = np.arange(self.added, self.added + stop - start)
        last, slot = self.added + stop - start - 1, self.added % self.capacity
        wraps = slot + stop - start > self.capacity
        slots: Any = serials % self.capacity if wraps else slice(slot, slot + stop - start)
        oldest = max(self.oldest, last + 1 - self.capacity)
        for frames, places, chain in zip(self._frames, self._places, chains, strict=True):
            found = frames.add(chain, None if before is None else places[before, 1], last, oldest)
            places[slots, 0], places[slots, 1] = found[:-1], found[1:]
        if before is not None:
            self.following[before] = self.added
        serials += 1
        serials[-1] = -1
        self.following[slots] = serials
        for name, column in self.columns.items():
            if type(column) is np.ndarray:
                column[slots] = plain[name][start:stop]
            else:
                for own, new in zip(leaves(column), leaves(plain[name]), strict=True):
                    own[slots] = new[start:stop]
        self.added, self.oldest = last + 1, oldest
        if episode is not None and chains and not _is_done(plain, stop - 1):
            self.open_ends[episode] = last
            while self.open_ends[stale := next(iter(self.open_ends))] < oldest:
                del self.open_ends[stale]

    def _continued(self, serial: int, chains: list[np.ndarray]) -> int | None:
        """Returns the slot of row `serial`, if `chains` start with its next observation.

        They may not, since a batch in between may have been lost.
        """
        if serial < self.oldest:
            return None
        slot = serial % self.capacity
        for frames, places, chain in zip(self._frames, self._places, chains, strict=True):
            if frames.read(places[slot, 1:]).tobytes() != chain[0].tobytes():
                return None
        return slot

    def serials_in(self, slots: np.ndarray) -> np.ndarray:
        """Returns the serial numbers of the rows that are now in `slots`."""
        return self.oldest + (slots - self.oldest) % self.capacity

    def read(self, serials: np.ndarray, n_step: int, gamma: float) -> dict[str, Nest]:
        """Returns the columns of these rows, as transitions of up to `n_step` steps."""
        slots = lasts = serials % self.capacity
        columns = {name: take_rows(column, slots) for name, column in self.columns.items()}
        if n_step > 1:
            lasts, changed = n_step_columns(self.columns, slots, self._next_slots, n_step, gamma)
            columns |= changed
            if SampleBatch.NEXT_OBS in columns:
                columns[SampleBatch.NEXT_OBS] = take_rows(self.columns[SampleBatch.NEXT_OBS], lasts)
        if self._frames:
            for name, at, side in zip(_OBSERVATIONS, (slots, lasts), (0, 1), strict=True):
                parts = zip(self._frames, self._places, strict=True)
                columns[name] = with_leaves(self._nest, [f.read(p[at, side]) for f, p in parts])
        return columns

    def _next_slots(self, slots: np.ndarray) -> np.ndarray:
        following = self.following[slots]
        return namespace(following).where(following < 0, -1, following % self.capacity)

    def get_page(self, start: int, stop: int) -> dict[str, Any]:
        """Returns a copy of the rows with these serial numbers, oldest first."""
        slots = np.arange(start, stop) % self.capacity
        places = [places[slots] for places in self._places]
        return {
            "added": stop,
            "columns": take_rows(self.columns, slots),
            "nest": self._nest,
            "frames": list(map(Frames.get_page, self._frames, places)),
            "places": places,
            "following": self.following[slots],
            "open_ends": [[*key, n] for key, n in self.open_ends.items() if start <= n < stop],
        }

    def add_page(self, page: Mapping[str, Any], start: int, stop: int) -> tuple[slice, int]:
        """Appends the page's rows that are numbered from `start` up to `stop`. They must fit.

        The rest of that span follows in later pages. Returns which of the page's rows were taken,
        and the offset from their saved serial numbers to their new ones.
        """
        first = page["added"] - len(page["following"])
        rows = slice(max(start, first) - first, min(stop, page["added"]) - first)
        moved = self.added - first - rows.start
        if not len(self):
            self._nest = page["nest"]
            kinds = [(one["shape"], one["frames"].dtype, one["axis"]) for one in page["frames"]]
            self._make_room(page["columns"], [Frames(*kind, self.capacity) for kind in kinds])
        self._check_fits(page["columns"], [np.empty((0, *one["shape"])) for one in page["frames"]])
        serials = np.arange(self.added, self.added + rows.stop - rows.start)
        slots, following = serials % self.capacity, page["following"][rows]
        for own, saved in zip(leaves(self.columns), leaves(page["columns"]), strict=True):
            own[slots] = saved[rows]
        each = zip(self._frames, self._places, page["frames"], page["places"], strict=True)
        for frames, places, saved_frames, saved in each:
            places[slots] = frames.add_page(saved_frames, saved[rows], serials, self.oldest)
        self.following[slots] = np.where(
            (following < 0) | (following >= stop), -1, following + moved
        )
        self.open_ends |= {tuple(k): n + moved for *k, n in page["open_ends"] if start <= n < stop}
        self.added += len(serials)
        return rows, moved


def _widened(name: str, own: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Returns `own` in a dtype that holds `new` too. Floats may be rounded to its precision."""
    is_text = {own.dtype.kind in "SU", new.dtype.kind in "SU"}
    if own.shape[1:] != new.shape[1:] or (len(is_text) > 1 and not own.dtype.hasobject):
        raise ValueError(
            f"The replay buffer's {name!r} is {own.dtype}{list(own.shape[1:])}, so "
            f"{new.dtype}{list(new.shape[1:])} does not fit."
        )
    if own.dtype == np.float32 and new.dtype.kind == "f" and np.abs(new).max(initial=0) < 1e38:
        return own
    return own.astype(np.promote_types(own.dtype, new.dtype), copy=False)


def _segment_ends(batch: SampleBatch, obs: list[np.ndarray]) -> np.ndarray:
    ends = batch.segment_ends()
    if obs and dict.__contains__(batch, SampleBatch.NEXT_OBS):  # It may differ from `obs`.
        for leaf, after in zip(obs, leaves(batch[SampleBatch.NEXT_OBS]), strict=True):
            ends[:-1] |= (leaf[1:] != after[:-1]).any(tuple(range(1, leaf.ndim)))
    return ends.nonzero()[0]


def _episode_of(columns: Mapping[str, Nest], row: int) -> tuple[Any, ...] | None:
    if SampleBatch.EPS_ID not in columns:
        return None
    agents = columns.get(SampleBatch.AGENT_INDEX)
    return columns[SampleBatch.EPS_ID].item(row), 0 if agents is None else agents.item(row)


def _is_done(columns: Mapping[str, Nest], row: int) -> bool:
    names = (SampleBatch.DONES, SampleBatch.TERMINATEDS, SampleBatch.TRUNCATEDS)
    return any(columns[name][row] for name in names if name in columns)
