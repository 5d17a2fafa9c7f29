"""One policy's experience."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from rollflow.batches import columns
from rollflow.core.errors import check_count, suggest
from rollflow.core.nests import Nest, leaves, map_leaves

if TYPE_CHECKING:
    from rollflow.batches.multi_agent import MultiAgentBatch


class SampleBatch(dict[str, Any]):
    """Named columns with rows on the first axis. `len(batch)` is its number of rows.

    A *segment* is a run of consecutive steps of one episode. Where `segment_end` is false, the
    next row is the next step; slicing, shuffling and joining all keep that true. So `new_obs`
    need not be stored: it is built on first use from `obs` and `final_obs`, which holds the
    observation after each segment's last row.
    """

    OBS = "obs"
    NEXT_OBS = "new_obs"
    ACTIONS = "actions"
    REWARDS = "rewards"
    TERMINATEDS = "terminateds"
    TRUNCATEDS = "truncateds"
    DONES = "dones"
    SEGMENT_END = "segment_end"
    EPS_ID = "eps_id"
    ENV_ID = "env_id"
    AGENT_INDEX = "agent_index"
    WORKER_INDEX = "worker_index"
    WEIGHTS_VERSION = "weights_version"
    ACTION_LOGP = "action_logp"
    ACTION_DIST_INPUTS = "action_dist_inputs"
    VF_PREDS = "vf_preds"
    NEXT_VF_PREDS = "next_vf_preds"
    ADVANTAGES = "advantages"
    VALUE_TARGETS = "value_targets"
    SEQ_LENS = "seq_lens"  # One entry per sequence, not per row.
    STATE_IN = "state_in"  # A tuple of arrays where a sequence begins, and None elsewhere.
    STATE_OUT = "state_out"  # The same after a segment that does not terminate.
    INFOS = "infos"
    PREV_ACTIONS = "prev_actions"
    PREV_REWARDS = "prev_rewards"

    def __init__(self, mapping: Any = (), /, *, final_obs: Nest = None, **more: Any) -> None:
        self._final_obs: Nest = final_obs
        if isinstance(mapping, SampleBatch):
            super().__init__(mapping.items())
            self._final_obs = mapping._final_obs if final_obs is None else final_obs
            self.update(more)
            return
        super().__init__(mapping, **more)
        counts = set()
        for name, column in self.items():
            if type(column) is np.ndarray and column.ndim and name != self.SEQ_LENS:
                counts.add(len(column))
            else:
                super().__setitem__(name, column := columns.as_column(name, column))
                counts |= set() if name == self.SEQ_LENS else columns.row_counts(column)
        if len(counts) > 1:
            each = ((n, columns.row_counts(c)) for n, c in self.items() if n != self.SEQ_LENS)
            listed = ", ".join(f"{name} has {'/'.join(map(str, rows))}" for name, rows in each)
            raise ValueError(f"A batch's columns must have the same number of rows: {listed}.")

    @property
    def count(self) -> int:
        for name, column in self.items():
            if name != self.SEQ_LENS:
                return (
                    len(column) if type(column) is np.ndarray else int(leaves(column)[0].shape[0])
                )
        return 0

    def env_steps(self) -> int:
        return self.count

    def agent_steps(self) -> int:
        return self.count

    def size_bytes(self) -> int:
        stored = [*self.values(), () if self._final_obs is None else self._final_obs]
        return sum(leaf.nbytes for leaf in leaves(stored))

    def __len__(self) -> int:
        return self.count

    def __repr__(self) -> str:
        return f"SampleBatch({self.count} rows: {', '.join(self.keys())})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),), {"_final_obs": self._final_obs}

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            start, stop, step = key.indices(self.count)
            return self.slice(start, stop) if step == 1 else self.take(np.arange(start, stop, step))
        return dict.__getitem__(self, key)

    def __contains__(self, name: object) -> bool:
        return (
            dict.__contains__(self, name)
            or (name == self.NEXT_OBS and self._final_obs is not None)
            or (name == self.DONES and super().__contains__(self.TERMINATEDS))
            or (name == self.SEQ_LENS and super().__contains__(self.STATE_IN))
        )

    def __missing__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(f"The batch has no column {name!r}. {suggest(name, self.keys())}")
        if name == self.DONES:
            return np.logical_or(self[self.TERMINATEDS], self.get(self.TRUNCATEDS, False))
        if name == self.SEQ_LENS:
            starts = [row for row, s in enumerate(self[self.STATE_IN]) if s is not None or not row]
            return np.diff([*starts, self.count])
        self._store_next_obs()
        return self[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def __setitem__(self, name: str, value: Any) -> None:
        column = columns.as_column(name, value)
        others = (c for n, c in self.items() if n not in (name, self.SEQ_LENS))
        if name != self.SEQ_LENS and (other := next(others, None)) is not None:
            rows = columns.row_counts(column)
            if rows != columns.row_counts(other):
                raise ValueError(
                    f"Column {name!r} has {max(rows)} rows, but the batch has {self.count}."
                )
        if name in (self.OBS, self.NEXT_OBS, self.SEGMENT_END):
            self._store_next_obs()
        super().__setitem__(name, column)
        if (
            name in (self.TERMINATEDS, self.TRUNCATEDS)
            and {self.TERMINATEDS, self.DONES} <= self.keys()
        ):
            super().__setitem__(self.DONES, self.__missing__(self.DONES))

    def update(self, *mapping: Any, **more: Any) -> None:
        for name, value in dict(*mapping, **more).items():
            self[name] = value

    def setdefault(self, name: str, default: Any = None) -> Any:
        if name not in self:
            self[name] = default
        return self[name]

    def __ior__(self, other: Any) -> Self:  # type: ignore[override]
        self.update(other)
        return self

    def __or__(self, other: Any) -> SampleBatch:  # type: ignore[override]
        return self.copy(shallow=True).__ior__(other)

    def __delitem__(self, name: str) -> None:
        if name in (self.OBS, self.NEXT_OBS, self.SEGMENT_END):
            self._store_next_obs()
        super().__delitem__(name)

    def pop(self, name: str, *default: Any) -> Any:
        if name not in self and default:
            return default[0]
        column = self[name]
        if super().__contains__(name):  # `dones` may be only derived from other columns.
            del self[name]
        return column

    def popitem(self) -> tuple[str, Any]:
        self._store_next_obs()
        return super().popitem()

    def clear(self) -> None:
        self._final_obs = None
        super().clear()

    def segment_ends(self) -> np.ndarray:
        """For each row, whether the next row is anything other than the next step."""
        ends = np.zeros(self.count, bool)
        for name in (self.SEGMENT_END, self.DONES):
            if name in self:
                ends |= self[name].astype(bool)
        if self.EPS_ID in self:
            ends[:-1] |= self[self.EPS_ID][1:] != self[self.EPS_ID][:-1]
        ends[-1:] = True
        return ends

    def next_obs_at(self, rows: np.ndarray) -> Nest:
        """`batch["new_obs"][rows]`, without building the whole column."""
        self.decompress_if_needed()
        if self._final_obs is None:
            return columns.take_rows(self[self.NEXT_OBS], rows)
        ends = self[self.SEGMENT_END]
        at_end = ends[rows]
        segments = ends.cumsum()[rows[at_end]] - 1

        def following(obs: np.ndarray, final: np.ndarray) -> np.ndarray:
            result = obs[np.minimum(rows + 1, len(obs) - 1)]
            result[at_end] = final[segments]
            return result

        return map_leaves(following, self[self.OBS], self._final_obs)

    def _store_next_obs(self) -> None:
        if self._final_obs is not None:
            super().__setitem__(self.NEXT_OBS, self.next_obs_at(np.arange(self.count)))
            self._final_obs = None

    def copy(self, shallow: bool = False) -> SampleBatch:
        """With `shallow`, the copy shares the arrays but can take new columns of its own."""
        copied = SampleBatch(self)
        if not shallow:
            dict.update(copied, map_leaves(lambda leaf: leaf.copy(), dict(self)))
            if self._final_obs is not None:
                copied._final_obs = map_leaves(np.copy, self._final_obs)
        return copied

    def slice(self, start: int, end: int) -> SampleBatch:
        """Rows `start` up to `end`. Columns are views where they can be."""
        start, end, _ = slice(start, end).indices(self.count)
        end = max(start, end)
        part = self._select(np.arange(start, end), slice(start, end))
        if super().__contains__(self.SEQ_LENS):
            lengths = np.diff(np.clip(np.cumsum(self[self.SEQ_LENS]), start, end), prepend=start)
            part[self.SEQ_LENS] = lengths[lengths > 0]
        return part

    def take(self, rows: Any) -> SampleBatch:
        """The rows that a list of indices or a mask picks. `seq_lens` is left out."""
        indices = np.arange(self.count)[rows]
        return self._select(indices, indices)

    def _select(self, indices: np.ndarray, index: Any) -> SampleBatch:
        self.decompress_if_needed()
        picked = {n: columns.take_rows(c, index) for n, c in self.items() if n != self.SEQ_LENS}
        final_obs = None
        if self.SEGMENT_END in picked:
            ends = picked[self.SEGMENT_END] | (np.diff(indices, append=-1) != 1)
            picked[self.SEGMENT_END] = ends
            if self._final_obs is not None:
                final_obs = self.next_obs_at(indices[ends])
        return SampleBatch(picked, final_obs=final_obs)

    def shuffle(self, seed: int | np.random.Generator | None = None) -> SampleBatch:
        """Shuffles the rows in place, whole sequences if there are any, and returns the batch."""
        rng: Any = np.random if seed is None else np.random.default_rng(seed)
        if self.SEQ_LENS in self:
            lengths = self[self.SEQ_LENS]
            order = rng.permutation(len(lengths))
            shuffled = self.take(np.argsort(np.repeat(np.argsort(order), lengths), kind="stable"))
            if super().__contains__(self.SEQ_LENS):
                shuffled[self.SEQ_LENS] = lengths[order]
        else:
            shuffled = self.take(rng.permutation(self.count))
        super().update(shuffled)
        self._final_obs = shuffled._final_obs
        return self

    def rows(self) -> Iterator[dict[str, Any]]:
        """Each row as a dictionary. Slow: for tests and for looking."""
        self.decompress_if_needed()._store_next_obs()
        names = [name for name in self if name != self.SEQ_LENS]
        for row in range(self.count):
            yield {name: columns.take_rows(self[name], row) for name in names}

    def split_by_episode(self) -> list[SampleBatch]:
        """A batch for each run of rows that belong to one episode."""
        if self.EPS_ID in self:
            changes = self[self.EPS_ID][1:] != self[self.EPS_ID][:-1]
            if self.DONES in self and self.AGENT_INDEX not in self:  # A batch may be repeated.
                changes |= self[self.DONES][:-1].astype(bool)
        elif self.DONES in self:
            changes = self[self.DONES][:-1]
        else:
            raise KeyError("Splitting by episode needs an 'eps_id' or a 'dones' column.")
        return self._split_at(np.flatnonzero(changes) + 1)

    def split_by_segment(self) -> list[SampleBatch]:
        return self._split_at(np.flatnonzero(self.segment_ends()[:-1]) + 1)

    def timeslices(self, size: int) -> list[SampleBatch]:
        """Consecutive slices of `size` rows. The short last one is kept."""
        size = check_count("The size of a timeslice", size)
        return self._split_at(range(size, self.count, size))

    def _split_at(self, cuts: Iterable[int]) -> list[SampleBatch]:
        bounds = itertools.pairwise([0, *cuts, self.count])
        return [self.slice(start, end) for start, end in bounds if start < end]

    def as_multi_agent(self) -> MultiAgentBatch:
        from rollflow.batches.multi_agent import DEFAULT_POLICY_ID, MultiAgentBatch

        return MultiAgentBatch({DEFAULT_POLICY_ID: self}, self.count)

    def compress(self, names: Iterable[str] = (OBS, NEXT_OBS)) -> SampleBatch:
        """Compresses these columns in place, and returns the batch."""
        for name in self.keys() & set(names):
            super().__setitem__(name, map_leaves(columns.compressed, self[name]))
        return self

    def decompress_if_needed(self) -> SampleBatch:
        for name, column in self.items():
            if not isinstance(column, np.ndarray):
                super().__setitem__(name, map_leaves(columns.decompressed, column))
        return self

    def concat(self, other: SampleBatch) -> SampleBatch:
        return self.concat_samples([self, other])

    @staticmethod
    def concat_samples(samples: Sequence[Any]) -> Any:
        """The batches' rows, one after another. Takes `MultiAgentBatch`es too."""
        from rollflow.batches.multi_agent import concat_samples

        return concat_samples(samples)


def concat_sample_batches(batches: Sequence[SampleBatch]) -> SampleBatch:
    parts = [batch.copy(shallow=True) for batch in batches if batch.count]
    if len(parts) <= 1:
        return parts[0] if parts else SampleBatch(batches[0] if batches else ())
    all_lazy = all(part._final_obs is not None for part in parts)
    for part in parts:
        part.decompress_if_needed()
        if not all_lazy:
            part._store_next_obs()
        if differing := part.keys() ^ parts[0].keys():
            raise ValueError(
                f"Cannot join batches with different columns: only some have {sorted(differing)}."
            )
    joined = {}
    for name in parts[0]:
        try:
            joined[name] = columns.concat_columns([part[name] for part in parts])
        except ValueError as error:
            raise ValueError(f"Cannot join column {name!r}: {error}") from error
    final_obs = columns.concat_columns([part._final_obs for part in parts]) if all_lazy else None
    return SampleBatch(joined, final_obs=final_obs)
