"""Batches of experience: `SampleBatch` for one policy, and `MultiAgentBatch` for several."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from rollflow.batches import columns
from rollflow.batches.rllib import TRAJECTORY_IDS, columns_from_rllib, is_rllibs
from rollflow.core.arrays import Array, as_type, copy_of, is_tensor, like, namespace, to_numpy
from rollflow.core.errors import check_count, describe, suggest
from rollflow.core.nests import Nest, leaves, map_leaves
from rollflow.core.notices import warn_once

DEFAULT_POLICY_ID = "default_policy"


class SampleBatch(dict[str, Any]):
    """One policy's experience, as named columns with rows on the first axis.

    It is made like a dictionary, and `len(batch)` is its number of rows. A *segment* is a run of
    consecutive steps of one episode. Where `segment_end` is false, the next row is the next step;
    slicing, shuffling and joining all keep that true. So `new_obs` need not be stored: it is built
    on first use from `obs` and `final_obs`, which holds the observation after each segment's last
    row. The columns are NumPy arrays, or tensors if the batch was sampled on a GPU.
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
            if more:
                self.update(more)
            return
        super().__init__(mapping, **more)
        counts = {len(x) if type(x) is np.ndarray and x.ndim else None for x in self.values()}
        if len(counts) == 1 and None not in counts:
            return
        counts = set()
        for name, column in self.items():
            super().__setitem__(name, column := columns.as_column(name, column))
            counts |= set() if name == self.SEQ_LENS else columns.row_counts(column)
        if len(counts) > 1:
            each = ((n, columns.row_counts(c)) for n, c in self.items() if n != self.SEQ_LENS)
            listed = ", ".join(f"{name} has {'/'.join(map(str, rows))}" for name, rows in each)
            raise ValueError(f"A batch's columns must have the same number of rows: {listed}.")

    @property
    def count(self) -> int:
        """The number of rows."""
        for name, column in self.items():
            if name != self.SEQ_LENS:
                return (
                    len(column) if type(column) is np.ndarray else int(leaves(column)[0].shape[0])
                )
        return 0

    @property
    def device(self) -> Any:
        """The device of a batch of tensors, or None for one of NumPy arrays."""
        if type(next(iter(self.values()), None)) is np.ndarray:
            return None
        return first.device if is_tensor(first := self._first_array()) else None

    def _first_array(self) -> Any:
        column = next(iter(self.values()), None)
        return column if type(column) is np.ndarray else next(iter(leaves(column)), None)

    def to_numpy(self) -> SampleBatch:
        """Returns a batch whose columns are NumPy arrays. It shares those that already are."""
        copied = SampleBatch(self)
        dict.update(copied, map_leaves(to_numpy, dict(self)))
        for name in self.keys() & {self.STATE_IN, self.STATE_OUT} if self.device else ():
            copied[name] = np.fromiter((map_leaves(to_numpy, x) for x in self[name]), object)
        return copied

    def env_steps(self) -> int:
        """Returns the number of environment steps, which is the number of rows."""
        return self.count

    def agent_steps(self) -> int:
        """Returns the number of agent steps, which is the number of rows."""
        return self.count

    def size_bytes(self) -> int:
        """Returns the size of the stored arrays in bytes."""
        stored = [*self.values(), () if self._final_obs is None else self._final_obs]
        return sum(leaf.nbytes for leaf in leaves(stored))

    def __len__(self) -> int:
        return self.count

    def __repr__(self) -> str:
        return f"SampleBatch({self.count} rows: {', '.join(self.keys())})"

    def __reduce__(self) -> tuple[Any, ...]:
        # Whoever unpickles it may have no GPU.
        return (
            type(self),
            (dict(self if self.device is None else self.to_numpy()),),
            {"_final_obs": self._final_obs},
        )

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
        """Derives `dones`, `seq_lens` or `new_obs` from the stored columns."""
        if name not in self:
            raise KeyError(f"The batch has no column {name!r}. {suggest(name, self.keys())}")
        if name == self.DONES:
            terminateds = self[self.TERMINATEDS]
            truncateds = self.get(self.TRUNCATEDS, terminateds)
            return namespace(terminateds).logical_or(terminateds, truncateds)
        if name == self.SEQ_LENS:
            starts = [row for row, s in enumerate(self[self.STATE_IN]) if s is not None or not row]
            return np.diff([*starts, self.count])
        self._store_next_obs()
        return self[name]

    def get(self, name: str, default: Any = None) -> Any:
        """Returns the stored or derived column `name`, or else `default`."""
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
        changes_dones = name in (self.TERMINATEDS, self.TRUNCATEDS)
        if changes_dones and {self.TERMINATEDS, self.DONES} <= self.keys():
            super().__setitem__(self.DONES, self.__missing__(self.DONES))

    def update(self, *mapping: Any, **more: Any) -> None:
        """Sets columns as `dict.update` does, and checks their number of rows."""
        for name, value in dict(*mapping, **more).items():
            self[name] = value

    def setdefault(self, name: str, default: Any = None) -> Any:
        """Returns the column `name`, after setting it to `default` if it is missing."""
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
        """Removes the column `name` and returns it, or `default` if it is missing."""
        if name not in self and default:
            return default[0]
        column = self[name]
        if super().__contains__(name):  # `dones` may be only derived from other columns.
            del self[name]
        return column

    def popitem(self) -> tuple[str, Any]:
        """Removes the last column, and returns it with its name."""
        self._store_next_obs()
        return super().popitem()

    def clear(self) -> None:
        """Removes all columns."""
        self._final_obs = None
        super().clear()

    def segment_ends(self) -> Array:
        """Returns a mask of the rows whose next row is not the next step of their episode."""
        if not is_tensor(first := self._first_array()):
            ends = np.empty(self.count, bool)
            np.logical_or(self.get(self.SEGMENT_END, False), self.get(self.DONES, False), ends)
        else:
            ends = first.new_zeros(self.count, dtype=bool)
            for flags in (self[name] for name in (self.SEGMENT_END, self.DONES) if name in self):
                ends |= like(as_type(flags, "bool"), ends)
        if (ids := dict.get(self, self.EPS_ID)) is not None:
            ends[:-1] |= like(ids[1:] != ids[:-1], ends)
        ends[-1:] = True
        return ends

    def next_obs_at(self, rows: np.ndarray) -> Nest:
        """Returns `batch["new_obs"][rows]`, without building the whole column."""
        self.decompress_if_needed()
        if self._final_obs is None:
            return columns.take_rows(self[self.NEXT_OBS], rows)
        ends = self[self.SEGMENT_END]
        if np.array_equal(rows, ends.nonzero()[0]):  # What returns and replay ask for.
            return map_leaves(
                lambda x, end: np.array(end, x.dtype), self[self.OBS], self._final_obs
            )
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
        """Returns a copy. A `shallow` one shares the arrays, but can take new columns."""
        copied = SampleBatch(self)
        if not shallow:
            dict.update(copied, map_leaves(copy_of, dict(self)))
            if self._final_obs is not None:
                copied._final_obs = map_leaves(np.copy, self._final_obs)
        return copied

    def slice(self, start: int, end: int) -> SampleBatch:
        """Returns the rows from `start` up to `end`. Columns are views where they can be."""
        start, end, _ = slice(start, end).indices(self.count)
        end = max(start, end)
        part = self._select(np.arange(start, end), slice(start, end))
        if super().__contains__(self.SEQ_LENS):
            lengths = np.diff(np.clip(np.cumsum(self[self.SEQ_LENS]), start, end), prepend=start)
            part[self.SEQ_LENS] = lengths[lengths > 0]
        return part

    def take(self, rows: Any) -> SampleBatch:
        """Returns the rows that a list of indices or a mask picks. `seq_lens` is left out."""
        if is_tensor(rows) and self.device is not None:
            indices = namespace(rows).arange(self.count, device=self.device)[rows]
        else:
            indices = np.arange(self.count)[to_numpy(rows)]
        return self._select(indices, indices)

    def _select(self, indices: Array, index: Any) -> SampleBatch:
        self.decompress_if_needed()
        uploaded = like(index, self._first_array()) if self.device and index is indices else index
        picked = {
            name: columns.take_rows(column, index if type(column) is np.ndarray else uploaded)
            for name, column in self.items()
            if name != self.SEQ_LENS
        }
        final_obs = None
        if self.SEGMENT_END in picked:
            gaps = namespace(indices).roll(indices, -1) != indices + 1
            gaps[-1:] = True
            ends = picked[self.SEGMENT_END] | like(gaps, picked[self.SEGMENT_END])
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
        """Yields each row as a dictionary. This is slow, and meant for tests and debugging."""
        self.decompress_if_needed()._store_next_obs()
        names = [name for name in self if name != self.SEQ_LENS]
        for row in range(self.count):
            yield {name: columns.take_rows(self[name], row) for name in names}

    def split_by_episode(self) -> list[SampleBatch]:
        """Returns a batch for each run of rows that belong to one episode."""
        if self.EPS_ID in self:
            changes = self[self.EPS_ID][1:] != self[self.EPS_ID][:-1]
            if self.DONES in self and self.AGENT_INDEX not in self:  # The id may repeat.
                changes |= as_type(self[self.DONES][:-1], "bool")
        elif self.DONES in self:
            changes = self[self.DONES][:-1]
        else:
            raise KeyError("Splitting by episode needs an 'eps_id' or a 'dones' column.")
        return self._split_at(np.flatnonzero(to_numpy(changes)) + 1)

    def split_by_segment(self) -> list[SampleBatch]:
        """Returns a batch for each segment."""
        return self._split_at(np.flatnonzero(to_numpy(self.segment_ends()[:-1])) + 1)

    def timeslices(self, size: int) -> list[SampleBatch]:
        """Returns consecutive slices of `size` rows. The last one may be shorter."""
        size = check_count("The size of a timeslice", size)
        return self._split_at(range(size, self.count, size))

    def _split_at(self, cuts: Iterable[int]) -> list[SampleBatch]:
        bounds = itertools.pairwise([0, *cuts, self.count])
        return [self.slice(start, end) for start, end in bounds if start < end]

    def as_multi_agent(self) -> MultiAgentBatch:
        """Returns a `MultiAgentBatch` in which these rows belong to the default policy."""
        return MultiAgentBatch({DEFAULT_POLICY_ID: self}, self.count)

    def compress(self, names: Iterable[str] = (OBS, NEXT_OBS)) -> SampleBatch:
        """Compresses the columns `names` in place, and returns the batch."""
        for name in self.keys() & set(names):
            super().__setitem__(name, map_leaves(columns.compressed, self[name]))
        return self

    def decompress_if_needed(self) -> SampleBatch:
        """Decompresses any compressed columns in place, and returns the batch."""
        for name, column in self.items():
            if not isinstance(column, np.ndarray):
                super().__setitem__(name, map_leaves(columns.decompressed, column))
        return self

    def concat(self, other: SampleBatch) -> SampleBatch:
        """Returns a batch of these rows, followed by those of `other`."""
        return self.concat_samples([self, other])

    @staticmethod
    def concat_samples(samples: Sequence[Any]) -> Any:
        """Joins `samples` into one batch, in order. They may be `MultiAgentBatch`es too."""
        return concat_samples(samples)


class MultiAgentBatch:
    """Several policies' experience, as a `SampleBatch` for each policy id.

    `count` is `env_steps`, the number of environment steps. Many agents may act in each.
    """

    def __init__(self, policy_batches: Mapping[str, SampleBatch], env_steps: int) -> None:
        self.policy_batches = dict(policy_batches)
        for policy_id, batch in policy_batches.items():
            if isinstance(batch, SampleBatch):
                continue
            if not is_rllibs(batch, "SampleBatch"):
                raise TypeError(f"Policy {policy_id!r} needs a SampleBatch, not {describe(batch)}.")
            self.policy_batches[policy_id] = rows_from_rllib(batch)
        self.count = check_count("env_steps", env_steps, least=0)

    def env_steps(self) -> int:
        """Returns the number of environment steps."""
        return self.count

    def agent_steps(self) -> int:
        """Returns the number of rows of all policies."""
        return sum(batch.count for batch in self.policy_batches.values())

    def size_bytes(self) -> int:
        """Returns the size of the stored arrays in bytes."""
        return sum(batch.size_bytes() for batch in self.policy_batches.values())

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, policy_id: str) -> SampleBatch:
        return self.policy_batches[policy_id]

    def __contains__(self, policy_id: object) -> bool:
        return policy_id in self.policy_batches

    def __repr__(self) -> str:
        return f"MultiAgentBatch({self.policy_batches}, env_steps={self.count})"

    def copy(self, shallow: bool = False) -> MultiAgentBatch:
        """Returns a copy. A `shallow` one shares the arrays, but can take new columns."""
        copies = {name: batch.copy(shallow) for name, batch in self.policy_batches.items()}
        return MultiAgentBatch(copies, self.count)

    def to_numpy(self) -> MultiAgentBatch:
        """Returns a batch whose columns are NumPy arrays. It shares those that already are."""
        on_host = {name: batch.to_numpy() for name, batch in self.policy_batches.items()}
        return MultiAgentBatch(on_host, self.count)

    def as_multi_agent(self) -> MultiAgentBatch:
        """Returns this batch itself."""
        return self

    def compress(self, names: Iterable[str] = (SampleBatch.OBS, SampleBatch.NEXT_OBS)) -> Self:
        """Compresses each policy's columns `names` in place, and returns the batch."""
        names = list(names)
        for batch in self.policy_batches.values():
            batch.compress(names)
        return self

    def decompress_if_needed(self) -> MultiAgentBatch:
        """Decompresses any compressed columns in place, and returns the batch."""
        for batch in self.policy_batches.values():
            batch.decompress_if_needed()
        return self

    @staticmethod
    def concat_samples(samples: Sequence[Batch]) -> MultiAgentBatch:
        """Joins `samples` of either kind into one `MultiAgentBatch`, policy by policy."""
        by_policy: dict[str, list[SampleBatch]] = {}
        for sample in samples:
            for policy_id, batch in per_policy(sample).items():
                by_policy.setdefault(policy_id, []).append(batch)
        joined = {policy_id: _concat_rows(parts) for policy_id, parts in by_policy.items()}
        return MultiAgentBatch(joined, sum(sample.count for sample in samples))


Batch = SampleBatch | MultiAgentBatch


def is_batch(item: Any) -> bool:
    """Returns whether `item` is a batch of either kind, ours or RLlib's."""
    return isinstance(item, Batch) or is_rllibs(item, "SampleBatch", "MultiAgentBatch")


def check_sample_batch_type(batch: Any) -> None:
    """Raises `TypeError` unless `batch` is a `SampleBatch` or a `MultiAgentBatch`."""
    if not is_batch(batch):
        raise TypeError(f"Wanted a SampleBatch or a MultiAgentBatch, but got {describe(batch)}.")


def from_rllib(batch: Any) -> Batch:
    """Converts RLlib's batch to ours, sharing its arrays. Ours are returned as they are."""
    if isinstance(batch, Batch):
        return batch
    check_sample_batch_type(batch)
    if is_rllibs(batch, "SampleBatch"):
        return rows_from_rllib(batch)
    return MultiAgentBatch(batch.policy_batches, batch.count)


def per_policy(batch: Batch) -> dict[str, SampleBatch]:
    """Returns `{policy_id: SampleBatch}`. A `SampleBatch` belongs to the default policy."""
    if isinstance(batch := from_rllib(batch), SampleBatch):
        return {DEFAULT_POLICY_ID: batch}
    return batch.policy_batches


def with_policy_batches(batch: Batch, policy_batches: Mapping[str, SampleBatch]) -> Batch:
    """Returns a batch of the same kind and step count as `batch`, with these rows."""
    if not hasattr(batch, "policy_batches") and policy_batches.keys() == {DEFAULT_POLICY_ID}:
        return policy_batches[DEFAULT_POLICY_ID]
    return MultiAgentBatch(policy_batches, batch.count)


def concat_samples(samples: Sequence[Batch]) -> Batch:
    """Joins `samples` into one batch, in order. It is a `SampleBatch` if they all are."""
    samples = [from_rllib(sample) for sample in samples]
    single = [sample for sample in samples if isinstance(sample, SampleBatch)]
    if len(single) == len(samples):
        return _concat_rows(single)
    return MultiAgentBatch.concat_samples(samples)


def on_the_host(batch: SampleBatch, reader: str) -> SampleBatch:
    """Returns the batch in NumPy, for a `reader` that needs that. If it has to copy, it warns."""
    if batch.device is None:
        return batch
    warn_once(f"{reader} works in NumPy, so each batch is copied to the host, which is slower.")
    return batch.to_numpy()


def _concat_rows(batches: Sequence[SampleBatch]) -> SampleBatch:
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


def rows_from_rllib(theirs: Any) -> SampleBatch:
    """Converts RLlib's `SampleBatch` to ours. The arrays are shared, and `theirs` is unchanged."""
    batch = SampleBatch(columns_from_rllib(theirs))
    if ids := [batch[name] for name in TRAJECTORY_IDS if name in batch]:
        ends = batch.segment_ends()
        ends[:-1] |= np.any([column[1:] != column[:-1] for column in ids], 0)
        batch[SampleBatch.SEGMENT_END] = ends
    return batch
