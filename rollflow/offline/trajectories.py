"""Logged steps in a form that no format and no policy has a part in.

Their batches have `obs`, `new_obs`, `actions`, `rewards`, `terminateds` and `truncateds`, all as
the environment knew them. They may have `action_logp` and `infos`.
"""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rollflow.batches import SampleBatch
from rollflow.batches.columns import take_rows
from rollflow.core.errors import ConfigError
from rollflow.core.nests import leaves

MOST_BYTES_HELD = 2**27


class DatasetError(ConfigError):
    """Logged data cannot be used. The message names the file, and the line or the episode."""


class Trajectory(NamedTuple):
    """One agent's consecutive steps."""

    policy_id: str | None
    """None in data with one agent."""
    rows: SampleBatch
    begins_episode: bool
    origin: str
    """Where it was read, for error messages."""
    may_be_normalized: bool | None = False
    """Whether its actions may span -1 to 1. None if only `actions_in_input_normalized` can tell."""

    @property
    def has_ended(self) -> bool:
        return bool(self.rows[SampleBatch.DONES][-1])


def breaks_in(rows: SampleBatch) -> np.ndarray:
    """Returns which rows but the last are not followed by their `new_obs`."""
    pairs = zip(leaves(rows[SampleBatch.OBS]), leaves(rows[SampleBatch.NEXT_OBS]), strict=True)
    each = [_differ(obs[1:], after[:-1]).any(tuple(range(1, obs.ndim))) for obs, after in pairs]
    return np.any(each, 0)


def _differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compares floats within rounding, since a log may have been converted or printed."""
    if "f" in (first.dtype.kind, second.dtype.kind):
        return ~np.isclose(first, second, rtol=1e-5, atol=1e-6)
    return first != second


class Joiner:
    """Joins the pieces of episodes that are interleaved, as those in fragments are.

    Beyond `most_bytes` of unfinished episodes, it hands out the oldest as far as it has got.
    """

    def __init__(self, most_bytes: float = MOST_BYTES_HELD) -> None:
        self._open: dict[Hashable, list[Trajectory]] = {}
        self._bytes, self._most_bytes = 0, most_bytes

    def add(self, key: Hashable, piece: Trajectory) -> list[Trajectory]:
        """Takes a piece of the episode `key`, and returns the trajectories that are complete."""
        complete = []
        if (earlier := self._open.get(key)) and not _follows(earlier[-1].rows, piece.rows):
            complete.append(self._take(key))
        self._open.setdefault(key, []).append(piece)
        self._bytes += _size(piece)
        if piece.has_ended:
            complete.append(self._take(key))
        while self._bytes > self._most_bytes:
            complete.append(self._take(next(iter(self._open))))
        return complete

    def _take(self, key: Hashable) -> Trajectory:
        pieces = self._open.pop(key)
        self._bytes -= sum(map(_size, pieces))
        return pieces[0]._replace(rows=SampleBatch.concat_samples([one.rows for one in pieces]))

    def take_unfinished(self) -> list[Trajectory]:
        return [self._take(key) for key in list(self._open)]

    def get_state(self) -> list[Any]:
        return [[key, list(map(list, pieces))] for key, pieces in self._open.items()]

    def set_state(self, state: list[Any]) -> None:
        self._open = {key: [Trajectory(*fields) for fields in pieces] for key, pieces in state}
        self._bytes = sum(_size(piece) for pieces in self._open.values() for piece in pieces)


def _size(piece: Trajectory) -> int:
    return piece.rows.size_bytes() + 2000  # A batch's own objects outweigh a few small rows.


def _follows(before: Mapping[str, Any], after: Mapping[str, Any]) -> bool:
    last = leaves(take_rows(before[SampleBatch.NEXT_OBS], -1))
    first = leaves(take_rows(after[SampleBatch.OBS], 0))
    is_alike = before.keys() == after.keys() and [*map(np.shape, last)] == [*map(np.shape, first)]
    return is_alike and not any(_differ(a, b).any() for a, b in zip(last, first, strict=True))
