"""The SGD loop: loading batches, updating on their minibatches, and undoing a failed batch."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollflow.batches.columns import non_finite_rows
from rollflow.batches.sample_batch import SampleBatch
from rollflow.core.arrays import Array, like
from rollflow.core.errors import NonFiniteError
from rollflow.core.memory import keep_freed_memory
from rollflow.core.nests import Arrays, Nest, named_leaves
from rollflow.core.notices import warn_once
from rollflow.core.settings import Config
from rollflow.learning.minibatches import by_share
from rollflow.learning.placement import Placement
from rollflow.learning.sequences import GRID, Sequences, sequences_of
from rollflow.learning.statistics import (
    CUSTOM_METRICS_KEY,
    GRADIENT_NORM,
    LEARNER_STATS_KEY,
    TD_ERROR,
    Deferred,
    fetched,
    learner_info,
)
from rollflow.learning.updater import NonFiniteGradient, Updater

_OBSERVATIONS = (SampleBatch.OBS, SampleBatch.NEXT_OBS)
# A batch computes these when they are first read, so they may be missing from its keys.
_ON_DEMAND = (SampleBatch.NEXT_OBS, SampleBatch.DONES)


class Hooks(NamedTuple):
    """For a method that has work to do between its updates, which then run one at a time."""

    before_batch: Callable[[SampleBatch], Callable[[], None]]
    """May change the weights. It returns a function that puts the earlier ones back."""
    before_minibatch: Callable[[SampleBatch, Array], dict[str, Nest]]
    """(batch, rows) → columns for the update on those rows."""


class _Loaded(NamedTuple):
    batch: SampleBatch
    sequences: Sequences | None
    late_columns: Sequence[str]
    extras: dict[str, Nest]
    """Arrays that the loss reads, but that are no columns of the batch."""


class Learner:
    """Trains one model on loaded batches, through a backend's `Updater`.

    `name` is for error messages, `current_hyper` gives the values that are reported beside the
    loss's statistics, and `normalize` is applied to observations as they are loaded.
    """

    def __init__(
        self,
        updater: Updater,
        name: str,
        config: Config,
        current_hyper: Callable[[], Mapping[str, float]],
        normalize: Callable[[Nest], Nest],
        num_states: int = 0,
    ) -> None:
        self.updater = updater
        self._name = name
        self._current_hyper = current_hyper
        self._normalize = normalize
        self._num_states = num_states
        self._max_seq_len = config["model"]["max_seq_len"]
        if num_states and updater.is_sharded:
            warn_once("A model with memory needs whole sequences, so every tower holds every row.")
            updater.is_sharded = False
        self._loaded: dict[int, _Loaded] = {}
        self.late_columns: Callable[[SampleBatch, int], Mapping[str, Nest]] | None = None
        """(batch, buffer index) → the columns that depend on the current weights."""
        self.hooks: Hooks | None = None

    @property
    def compilations(self) -> int:
        """How many times the update has been compiled."""
        return self.updater.compilations

    def place(self, placement: Placement) -> None:
        """Moves to other devices. What has been learned stays, and loaded batches are dropped."""
        self.updater.place(placement)
        self._loaded.clear()

    def load(self, batch: SampleBatch, buffer_index: int, late_columns: Sequence[str] = ()) -> None:
        """Copies the batch to the devices, all but the `late_columns`."""
        keep_freed_memory()
        sequences = sequences_of(batch, self._num_states) if self._num_states else None
        extras = sequences.columns(self._normalize) if sequences else {}
        self._loaded[buffer_index] = _Loaded(batch, sequences, late_columns, extras)

        def read(name: str) -> Nest:
            if name in extras:
                return extras[name]
            return self._normalize(batch[name]) if name in _OBSERVATIONS else batch[name]

        on_demand = [name for name in _ON_DEMAND if name in batch]
        names = frozenset([*batch.keys(), *on_demand, *extras]) - set(late_columns)
        self.updater.load(names, read, buffer_index)

    def train(self, minibatches: Sequence[Array], buffer_index: int) -> dict[str, Any]:
        """Takes one update on each array of rows, and returns an `info`.

        If any update fails, the weights and the optimizer are as they were before the first. For a
        batch of tensors the statistics are `Deferred`, and a failure is raised when they are read.
        """
        batch, can_defer = self._loaded[buffer_index].batch, self.updater.can_defer
        if (shares := self.updater.shares) > 1:
            minibatches = [by_share(rows, shares) for rows in minibatches]
        if self.hooks is None:
            if can_defer and batch.device is not None:
                return self._enqueue([minibatches], buffer_index)
            return self._update(minibatches, buffer_index)
        state, restore_weights = self.get_state(), self.hooks.before_batch(batch)
        try:
            if can_defer:
                return fetched(self._enqueue([[rows] for rows in minibatches], buffer_index))
            infos = [self._update([rows], buffer_index) for rows in minibatches]
        except BaseException:
            restore_weights()
            self.set_state(state)
            raise
        return learner_info(infos, minibatches)

    def _update(self, minibatches: Sequence[Array], buffer_index: int) -> dict[str, Any]:
        self._load_late(minibatches, buffer_index)
        try:
            updates = self.updater.train(self._within_shares(minibatches), buffer_index)
        except NonFiniteGradient as failure:
            raise self._non_finite_error(failure.statistics, self._loaded[buffer_index]) from None
        return updates.info(minibatches, self._current_hyper())

    def _within_shares(self, minibatches: Sequence[Array]) -> Sequence[Array]:
        """Returns where each row lies on the tower that holds it."""
        shares = self.updater.shares
        return minibatches if shares == 1 else [rows // shares for rows in minibatches]

    def _enqueue(self, runs: Sequence[Sequence[Array]], buffer_index: int) -> dict[str, Any]:
        """Starts the updates on each run of minibatches, and returns their deferred `info`."""
        steps, loaded, hyper = [], self._loaded[buffer_index], self._current_hyper()
        for minibatches in runs:
            self._load_late(minibatches, buffer_index)
            steps += self.updater.enqueue(self._within_shares(minibatches), buffer_index)

        @functools.cache
        def fetch() -> dict[str, Any]:
            try:
                return self.updater.finish(steps).info([], hyper)
            except NonFiniteGradient as failure:
                raise self._non_finite_error(failure.statistics, loaded) from None

        groups = LEARNER_STATS_KEY, CUSTOM_METRICS_KEY
        info: dict[str, Any] = {group: Deferred(fetch, group) for group in groups}
        if all(step.td_error is not None for step in steps):
            pairs = list(zip(steps, (rows for run in runs for rows in run), strict=True))
            info[TD_ERROR] = _latest_errors(pairs, loaded.batch.count)
        return info

    def _load_late(self, minibatches: Sequence[np.ndarray], buffer_index: int) -> None:
        """Loads what depends on the current weights, or on these minibatches."""
        batch, sequences, late_columns, extras = self._loaded[buffer_index]
        added = self.hooks.before_minibatch(batch, minibatches[0]) if self.hooks else {}
        if sequences:
            added[GRID] = sequences.grid_for(
                minibatches, self.updater.placement.towers, self._max_seq_len
            )
        if added:
            extras.update(added)
            self.updater.add_columns(list(added), buffer_index)
        if late_columns and self.late_columns:
            batch.update(self.late_columns(batch, buffer_index))
            self.updater.add_columns(late_columns, buffer_index)

    def gradients(self, buffer_index: int) -> tuple[Arrays, dict[str, Any]]:
        """The unclipped gradient on a whole loaded batch, by weight name, and an `info`."""
        loaded = self._loaded[buffer_index]
        rows = by_share(np.arange(loaded.batch.count), self.updater.shares)
        self._load_late([rows], buffer_index)
        gradients, updates = self.updater.host_gradients(rows // self.updater.shares, buffer_index)
        if _non_finite_names(gradients):
            raise self._non_finite_error(updates.non_finite(), loaded)
        return gradients, updates.info([rows], self._current_hyper())

    def apply(self, gradients: Mapping[str, np.ndarray]) -> None:
        """Clips the gradients and takes one step."""
        try:
            self.updater.apply_host_gradients(gradients)
        except NonFiniteGradient as failure:
            if failure.statistics is None:
                raise self._earlier_error() from None
            names = ", ".join(_non_finite_names(gradients)) or "the weights"
            raise NonFiniteError(
                f"The gradient given for {names} has no finite norm. "
                "The weights and the optimizer are as they were."
            ) from None

    def _earlier_error(self) -> NonFiniteError:
        return NonFiniteError(
            f"{self._name}'s gradient was not finite on a batch since its statistics were last "
            "read. The weights and the optimizer are as they were before that batch."
        )

    def _non_finite_error(
        self, statistics: Sequence[str] | None, loaded: _Loaded
    ) -> NonFiniteError:
        if statistics is None:
            return self._earlier_error()
        source = _non_finite_source(loaded.batch.to_numpy(), statistics)
        return NonFiniteError(
            f"{self._name}'s gradient is not finite: {source}. "
            "The weights and the optimizer are as they were before this batch."
        )

    @property
    def peers(self) -> Any:
        """The learners in other processes that each gradient is averaged with, or None."""
        return self.updater.peers

    def join_peers(self, connect: Callable[[Any], Any]) -> None:
        """`connect` takes the device that this learns on, and returns the backend's `Peers`."""
        self.updater.peers = connect(self.updater.device)

    def leave_peers(self) -> None:
        if peers := self.peers:
            self.updater.peers = None
            peers.leave()

    def follow_peers(self, steps: int) -> None:
        """Takes the steps that the peers take, with no rows of its own."""
        self.updater.follow_peers(steps)  # type: ignore[attr-defined]  # PyTorch's alone.

    def get_state(self) -> dict[str, Any]:
        """The optimizer's state. The weights are the model's to save."""
        return self.updater.get_state()

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.updater.set_state(state)


def _latest_errors(steps: Sequence[tuple[Any, Array]], count: int) -> Array:
    """Returns each trained row's last `td_error`, in batch order. Several steps cover all rows."""
    step, rows = steps[0]
    if len(steps) == 1:
        return step.td_error[like(rows.argsort(), step.td_error)]
    latest = step.td_error.new_empty(count)
    for step, rows in steps:
        latest[like(rows, latest)] = step.td_error
    return latest


def _non_finite_names(gradients: Mapping[str, np.ndarray]) -> list[str]:
    return [name for name, gradient in gradients.items() if not np.isfinite(gradient).all()]


def _non_finite_source(batch: SampleBatch, statistics: Sequence[str]) -> str:
    """The earliest sign of a non-finite gradient: in a column, else in a term of the loss."""
    unknown = SampleBatch.ACTION_LOGP
    is_logged = unknown in batch and np.isnan(batch[unknown]).all()
    for column in batch:
        for name, leaf in named_leaves(column, batch[column]):
            if is_logged and column == unknown:
                return "'action_logp' is all NaN, as in logged data without action probabilities"
            if len(rows := non_finite_rows(np.asarray(leaf))):
                workers = batch.get(SampleBatch.WORKER_INDEX)
                origin = "" if workers is None else f", from worker {workers[rows[0]]}"
                return f"column {name!r} holds a NaN or an infinity at row {rows[0]}{origin}"
    if terms := [name for name in statistics if not name.endswith(GRADIENT_NORM)]:
        return f"the batch is finite, but the loss's {', '.join(terms)} came out NaN or infinite"
    return "the batch and the loss are finite, so look in the loss for a sqrt or log at 0"
