"""Storing observations as frames, so that rows which share a frame refer to one copy."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollflow.core.memory import check_fits_in_memory

# Beyond a frame for each row, each episode has a last observation.
ROOM_TO_SPARE = 1.05
_GROWTH = 1.1
_LEAST_FREE_SHARE = 0.02
_DEEPEST_STACK = 32


def possible_stack_axes(shape: Sequence[int]) -> list[int]:
    """Returns the axes along which an observation of this shape may be a stack of frames."""
    axes = (0, len(shape) - 1) if len(shape) > 1 else ()
    return [axis for axis in axes if 1 < shape[axis] <= _DEEPEST_STACK]


def stack_axis(obs: np.ndarray, next_obs: np.ndarray) -> int | None:
    """Returns the axis along which most `next_obs` are `obs` shifted by one frame, or None."""
    for axis in possible_stack_axes(obs.shape[1:]):
        before, after = (np.moveaxis(array, axis + 1, 1) for array in (obs, next_obs))
        if _is_shifted(before, after).mean() > 0.5:
            return axis
    return None


def frame_bytes(shape: Sequence[int], dtype: Any, axis: int | None) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize // (1 if axis is None else shape[axis])


def _is_shifted(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    return (before[:, 1:] == after[:, :-1]).reshape(len(before), -1).all(1)


class Frames:
    """A pool of frames for one array of the observations.

    An observation is `depth` places in the pool, or one if it is no stack. A place is free again
    once the last row that refers to it has been replaced. Every overlap is compared before it is
    relied on, so a wrong guess of `axis` costs memory and never data.
    """

    def __init__(self, shape: Sequence[int], dtype: Any, axis: int | None, rows: int) -> None:
        self.axis = axis
        self.shape = tuple(shape)
        self.depth = 1 if axis is None else shape[axis]
        frame = [size for index, size in enumerate(shape) if index != axis]
        self._pool = np.zeros((int(ROOM_TO_SPARE * rows) + 2 * self.depth, *frame), dtype)
        self._last_use = np.full(len(self._pool), -1)
        self._free = np.arange(len(self._pool))

    def add(
        self, chain: np.ndarray, first: np.ndarray | None, last_row: int, oldest_row: int
    ) -> np.ndarray:
        """Stores consecutive observations, and returns their places as [steps, depth].

        `first` gives the places of the first one, if it is stored already.
        """
        if self.axis is None:
            frames = chain if first is None else chain[1:]
        else:
            stacks = np.moveaxis(chain, self.axis + 1, 1)
            is_new = np.ones(stacks.shape[:2], bool)
            is_new[0] = first is None
            is_new[1:, :-1] = ~_is_shifted(stacks[:-1], stacks[1:])[:, None]
            frames = stacks[is_new]
        if first is not None:
            self._last_use[first] = last_row
        places = self._take_free(len(frames), oldest_row)
        self._pool[places], self._last_use[places] = frames, last_row
        places = places if first is None else np.concatenate([first, places])
        if self.axis is None:
            return places[:, None]
        is_new[0] = True
        return places[is_new.sum(1).cumsum()[:, None] + np.arange(-self.depth, 0)]

    def _take_free(self, count: int, oldest_row: int) -> np.ndarray:
        if len(self._free) < count:
            spare = np.count_nonzero(self._last_use < oldest_row) - count
            if spare < _LEAST_FREE_SHARE * len(self._pool):
                self._resize(int(_GROWTH * len(self._pool)) + count)
            self._free = np.flatnonzero(self._last_use < oldest_row)
        taken, self._free = self._free[:count], self._free[count:]
        return taken

    def _resize(self, size: int) -> None:
        check_fits_in_memory(
            size * self._pool[0].nbytes,
            f"A replay buffer with {size:,} frames",
            lambda _: "Its episodes are short, and each adds frames. Lower 'buffer_size'.",
        )
        self._last_use = np.append(self._last_use, np.full(size - len(self._pool), -1))
        # In place, so that there are never two pools. Nothing outside holds a view of it.
        self._pool.resize((size, *self._pool.shape[1:]), refcheck=False)

    def read(self, places: np.ndarray) -> np.ndarray:
        if self.axis is None:
            return self._pool.take(places[:, 0], 0)
        return np.ascontiguousarray(np.moveaxis(self._pool.take(places, 0), 1, self.axis + 1))

    @property
    def nbytes(self) -> int:
        return self._pool.nbytes + self._last_use.nbytes

    def get_page(self, places: np.ndarray) -> dict[str, Any]:
        """Returns a copy of the frames at these places, each once."""
        used = np.unique(places)
        return {
            "shape": list(self.shape),
            "axis": self.axis,
            "places": used,
            "frames": self._pool[used],
        }

    def add_page(
        self, page: Mapping[str, Any], saved: np.ndarray, serials: np.ndarray, oldest_row: int
    ) -> np.ndarray:
        """Stores the frames that the rows `serials` had at `saved`, and gives their new places."""
        used, each = np.unique(saved, return_inverse=True)
        taken = self._take_free(len(used), oldest_row)
        self._pool[taken] = page["frames"][np.searchsorted(page["places"], used)]
        places = taken[each].reshape(saved.shape)
        np.maximum.at(self._last_use, places, serials[:, None, None])
        return places
