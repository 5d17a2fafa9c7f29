"""The replay buffer that plans use: rows and their priorities for each policy."""

import math
import random
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollflow.batches.replay.episodes import Episodes
from rollflow.batches.replay.hindsight import Hindsight
from rollflow.batches.replay.on_device import PrioritizedOnDevice, WholeRows, suits_whole_rows
from rollflow.batches.replay.priorities import Prioritized, PrioritizedByEpisode, Uniform
from rollflow.batches.replay.rows import PRIORITIES, Rows, check_replay_fits
from rollflow.batches.replay.sequences import SequenceReplay
from rollflow.batches.replay.shards import restore_shards
from rollflow.batches.sample_batch import (
    Batch,
    MultiAgentBatch,
    SampleBatch,
    on_the_host,
    per_policy,
)
from rollflow.core.arrays import Array, as_type, is_tensor, to_device, to_numpy
from rollflow.core.errors import ConfigError, NonFiniteError, check_count, suggest

WEIGHTS = "weights"
BATCH_INDEXES = "batch_indexes"

# A page is a file, and takes a few times its size in memory. So the number and the size of pages
# both grow with the root of the buffer's size: 50 MB makes pages of 0.6 MB, and 5 GB of 6 MB.
_BYTES_PER_PAGE = 2**18, 2**26


class MultiAgentReplayBuffer:
    """A replay buffer that keeps each policy's latest `capacity` rows.

    It draws `replay_batch_size` rows at a time, by priority, or uniformly with
    `prioritized_replay_alpha=0`. It is one of `num_shards`, which share `capacity` and
    `learning_starts`. `n_step`, `gamma` and `max_seq_len` may be dictionaries by policy id.
    docs/replay.md describes every argument.
    """

    def __init__(
        self,
        num_shards: int = 1,
        learning_starts: int = 1000,
        capacity: int = 10000,
        replay_batch_size: int = 1,
        prioritized_replay_alpha: float = 0.6,
        prioritized_replay_beta: float = 0.4,
        prioritized_replay_eps: float = 1e-6,
        *,
        buffer_size: int | None = None,
        n_step: int | Mapping[str, int] = 1,
        gamma: float | Mapping[str, float] = 0.99,
        beta_annealing_batches: int = 0,
        prioritize_episodes: bool = False,
        learning_starts_episodes: int = 0,
        max_seq_len: int | Mapping[str, int] = 16,
        burn_in: int = 8,
        hindsight: Hindsight | None = None,
        seed: int | None = None,
    ) -> None:
        shards = check_count("num_shards", num_shards)

        def share(name: str, value: int, least: int = 0) -> int:
            return math.ceil(check_count(name, value, least) / shards)

        self.capacity = share("capacity", capacity if buffer_size is None else buffer_size, 1)
        self.learning_starts = share("learning_starts", learning_starts)
        self.learning_starts_episodes = share("learning_starts_episodes", learning_starts_episodes)
        self.replay_batch_size = check_count("replay_batch_size", replay_batch_size)
        self._alpha = _between("prioritized_replay_alpha", prioritized_replay_alpha, 0, math.inf)
        self._beta = _between("prioritized_replay_beta", prioritized_replay_beta, 0, 1)
        self._eps = _between("prioritized_replay_eps", prioritized_replay_eps, 1e-30, math.inf)
        self._annealing = check_count("beta_annealing_batches", beta_annealing_batches, 0)
        for value in _each(n_step):
            check_count("n_step", value)
        for discount in _each(gamma):
            _between("gamma", discount, 0, 1)
        check_replay_fits(self.capacity, 0)
        self._n_step, self._gamma = (
            dict(x) if isinstance(x, Mapping) else x for x in (n_step, gamma)
        )
        for value in _each(max_seq_len):
            check_count("max_seq_len", value)
        self._max_seq_len = dict(max_seq_len) if isinstance(max_seq_len, Mapping) else max_seq_len
        self._burn_in, self._hindsight = check_count("burn_in", burn_in, 0), hindsight
        self._indexes: dict[str, Episodes] = {}
        self._by_episode = prioritize_episodes
        by_policy = [set(x) for x in (n_step, gamma) if isinstance(x, Mapping)]
        self._policies = set.intersection(*by_policy) if by_policy else None
        # Unseeded, it draws its seed from the global generator, which a trainer's `seed` sets.
        self._rng = np.random.default_rng(random.getrandbits(64) if seed is None else seed)
        self._held: dict[str, tuple[Rows, Uniform]] = {}
        self._episodes: Counter[str] = Counter()
        self._batches = 0
        self.is_saved = False
        """Whether a `Replay` stage keeps it in checkpoints."""

    def __len__(self) -> int:
        return sum(len(rows) for rows, _ in self._held.values())

    def _empty(self, ring: type[Rows] = Rows) -> tuple[Rows, Uniform]:
        rows, kind = ring(self.capacity), PrioritizedByEpisode if self._by_episode else Prioritized
        return rows, kind(rows, self._alpha) if self._alpha else Uniform(rows)

    def _follow_to_device(self, name: str, batch: SampleBatch) -> SampleBatch:
        """Moves a policy's rows to a batch's device or, if it cannot, the batch to the host."""
        by_episode = self._by_episode or self.learning_starts_episodes or self._hindsight
        if by_episode or SampleBatch.STATE_IN in batch or not suits_whole_rows(batch):
            return on_the_host(batch, "Replay by episodes, or of these columns,")
        rows, selector = self._held[name]
        if rows.device is None:
            moved = WholeRows.copy_of(rows, batch.device)
            if isinstance(selector, Prioritized):
                self._held[name] = moved, PrioritizedOnDevice(moved, selector)
            else:
                self._held[name] = moved, Uniform(moved)
        return batch

    def add_batch(self, batch: Batch) -> None:
        """Copies in the rows of `batch`. A `priorities` column gives their first priorities."""
        for name, given in per_policy(batch).items():
            count = given.decompress_if_needed().count
            if count and not self._has_settings_for(name):
                raise ConfigError(f"The buffer's n_step and gamma have no entry for {name!r}.")
            if count and name not in self._held:
                self._held[name] = self._empty()
            if count and given.device is not None:
                given = self._follow_to_device(name, given)
            if count and self._hindsight:
                if SampleBatch.STATE_IN in given:
                    raise ConfigError("A memory's stored states would not fit goals in hindsight.")
                self._hindsight.check(given)
            for start in range(0, count, self.capacity):
                part = given if count <= self.capacity else given[start : start + self.capacity]
                first = self._priorities(name, part[PRIORITIES]) if PRIORITIES in part else None
                rows, selector = self._held[name]
                selector.add(rows.add(part), first)
                if SampleBatch.STATE_IN in part:
                    self._sequences(name).drop_spare_states(part.count)
            if self.learning_starts_episodes and SampleBatch.DONES in given:
                self._episodes[name] += int(given[SampleBatch.DONES].sum())

    def _index(self, name: str) -> Episodes:
        rows = self._held[name][0]
        if name not in self._indexes or self._indexes[name].rows is not rows:
            self._indexes[name] = Episodes(rows)
        return self._indexes[name]

    def _sequences(self, name: str) -> SequenceReplay:
        return SequenceReplay(self._index(name), _of(self._max_seq_len, name), self._burn_in)

    def _ready(self) -> list[str]:
        return [
            name
            for name, (rows, _) in self._held.items()
            if rows.added >= max(self.learning_starts, 1)
            and self._episodes[name] >= self.learning_starts_episodes
            and self._has_settings_for(name)  # A checkpoint may bring one that is now frozen.
        ]

    def _has_settings_for(self, name: str) -> bool:
        return self._policies is None or name in self._policies

    def is_ready(self) -> bool:
        """Returns whether some policy has had enough rows and episodes to be replayed."""
        return bool(self._ready())

    def replay(self) -> MultiAgentBatch | None:
        """Draws rows of each policy that is ready, or returns None if none is.

        The rows have two more columns: their importance `weights`, and `batch_indexes`.
        """
        batches, beta = {}, self.beta
        for name in self._ready():
            rows, selector = self._held[name]
            serials, weights = selector.draw(self._rng.random(self.replay_batch_size), beta)
            returns = _of(self._n_step, name), _of(self._gamma, name)
            if SampleBatch.STATE_IN in rows.columns:
                read = self._sequences(name).read
                columns, serials, weights = read(serials, weights, *returns, self._rng)
            elif self._hindsight:
                columns = self._hindsight.read(self._index(name), serials, *returns, self._rng)
            else:
                columns = rows.read(serials, *returns)
            ends = columns.get(SampleBatch.SEGMENT_END, np.ones(len(serials), bool))
            drawn = {SampleBatch.SEGMENT_END: ends, WEIGHTS: weights, BATCH_INDEXES: serials}
            if rows.device is not None:
                drawn = {key: to_device(column, rows.device) for key, column in drawn.items()}
            batches[name] = SampleBatch(columns | drawn)
        self._batches += bool(batches)
        return MultiAgentBatch(batches, self.replay_batch_size) if batches else None

    @property
    def beta(self) -> float:
        """The exponent of the importance weights, after any annealing so far."""
        risen = min(self._batches / self._annealing, 1) if self._annealing else 0
        return self._beta + risen * (1 - self._beta)

    def update_priorities(self, priorities: Mapping[str, tuple[Any, Any]]) -> None:
        """Sets priorities from `{policy id: (batch_indexes, td_errors)}`.

        Rows that have been replaced since they were drawn are skipped.
        """
        for name, (serials, errors) in priorities.items():
            if name not in self._held:
                raise ValueError(f"The buffer has no policy {name!r}. {suggest(name, self._held)}")
            if np.shape(serials) != np.shape(errors):
                raise ValueError(
                    f"There are errors of shape {np.shape(errors)} for {len(serials)} indexes."
                )
            self._held[name][1].update(serials, self._priorities(name, errors))

    def _priorities(self, name: str, errors: Any) -> Array:
        errors = errors if self._held[name][0].device else to_numpy(errors)
        priorities = abs(as_type(errors, "float64")) + self._eps
        if not is_tensor(priorities) and not np.isfinite(priorities).all():
            raise NonFiniteError(f"A priority for {name!r} is a NaN or an infinity.")
        return priorities

    def stats(self) -> dict[str, int]:
        """Returns `rows`, `rows_added` and `bytes`, summed over the policies."""
        held = [rows for rows, _ in self._held.values()]
        added, size = sum(rows.added for rows in held), sum(rows.nbytes for rows in held)
        return {"rows": len(self), "rows_added": added, "bytes": size}

    def get_state(self) -> dict[str, Any]:
        """Returns a copy of the whole buffer. A checkpoint reads it a page at a time instead."""
        outline = self.get_outline()
        pages = {name: self.get_page(name, *held[:2]) for name, held in outline["held"].items()}
        return {**outline, "policies": pages}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restores saved rows, and keeps its own settings. If not all fit, the newest are kept."""
        restore_shards([state], [self.call])

    def call(self, method: str, *arguments: Any) -> Any:
        """Runs the method named `method`, so that a buffer is saved as a replay actor is."""
        return getattr(self, method)(*arguments)

    def get_outline(self) -> dict[str, Any]:
        """Returns the state without the rows.

        `held` gives each policy's range of serial numbers, and its rows per page.
        """
        held: dict[str, tuple[int, int, int]] = {}
        for name, (rows, _) in self._held.items():
            per_row = rows.nbytes / rows.capacity
            size = np.clip(90 * math.sqrt(per_row * len(rows)), *_BYTES_PER_PAGE)
            held |= {name: (rows.oldest, rows.added, math.ceil(size / per_row))} if rows else {}
        return {
            "held": held,
            "capacity": self.capacity,
            "episodes": dict(self._episodes),
            "batches": self._batches,
            "generator": self._rng.bit_generator.state,
        }

    def get_page(self, name: str, start: int, stop: int) -> list[dict[str, Any]]:
        """Returns policy `name`'s rows and priorities from serial `start` up to `stop`."""
        rows, selector = self._held[name]
        # Another process may have added to a replay actor since the outline.
        start, stop = (min(max(serial, rows.oldest), rows.added) for serial in (start, stop))
        return [rows.get_page(start, stop), selector.get_page(start, stop)]

    def clear(self, episodes: Mapping[str, int], batches: int, generator: Any) -> None:
        """Drops all rows, and takes the counters and the generator of a saved outline."""
        self._held, self._episodes, self._batches = {}, Counter(episodes), batches
        self._indexes.clear()
        self._rng.bit_generator.state = generator or self._rng.bit_generator.state

    def add_page(self, name: str, page: Any, start: int, stop: int, added_before: int) -> None:
        """Appends the page's rows from `start` up to `stop`, by their saved serial numbers.

        If they are policy `name`'s first, `added_before` rows count as already added.
        """
        if name not in self._held:
            is_whole = {SampleBatch.OBS, SampleBatch.NEXT_OBS} <= page[0]["columns"].keys()
            rows, _ = self._held[name] = self._empty(WholeRows if is_whole else Rows)
            rows.added = rows.oldest = added_before
        rows, selector = self._held[name]
        taken, moved = rows.add_page(page[0], start, stop)
        selector.add_page(page[1], taken, (start, stop), moved)


def _each(setting: Any) -> list[Any]:
    return list(setting.values()) if isinstance(setting, Mapping) else [setting]


def _of(setting: Any, policy_id: str) -> Any:
    return setting[policy_id] if type(setting) is dict else setting


def _between(name: str, value: Any, least: float, most: float) -> float:
    if not (isinstance(value, int | float | np.number) and least <= value <= most):
        raise ConfigError(f"{name} must be a number from {least:g} to {most:g}, not {value!r}.")
    return float(value)
