"""Replaying runs of steps from a stored state, with a burn-in (Kapturowski et al. 2019).

A replayed batch holds only the rows to learn from, so a loss sees neither burn-in nor padding. A
sequence's first row has the stored state as `state_in`. Its `sequence_context` holds the model's
inputs from that state on: those of the burn-in, of the rows, and of the steps that targets need.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from rollflow.batches.columns import concat_columns, take_rows
from rollflow.batches.replay.episodes import Episodes, Place
from rollflow.batches.sample_batch import SampleBatch
from rollflow.core.errors import ConfigError
from rollflow.core.nests import Nest

CONTEXT = "sequence_context"
# Each input of a model, and the column of the row before that has it.
_INPUTS = {
    SampleBatch.OBS: SampleBatch.NEXT_OBS,
    SampleBatch.PREV_ACTIONS: SampleBatch.ACTIONS,
    SampleBatch.PREV_REWARDS: SampleBatch.REWARDS,
}


class _Window(NamedTuple):
    """Indices into an episode's `serials`."""

    serials: Any
    state: int
    start: int
    stop: int
    weight: float


class SequenceReplay:
    """Turns drawn rows into sequences of up to `length` rows, after `burn_in` steps."""

    def __init__(self, episodes: Episodes, length: int, burn_in: int) -> None:
        self._episodes, self._rows = episodes, episodes.rows
        self._length, self._burn_in = length, burn_in

    def _stored(self, serials: Any, indices: range) -> list[int]:
        """Returns those of an episode's rows that have a state."""
        states, capacity = self._rows.columns[SampleBatch.STATE_IN], self._rows.capacity
        return [index for index in indices if states[serials[index] % capacity] is not None]

    def drop_spare_states(self, count: int) -> None:
        """Thins out the states before the newest `count` rows. Each fragment brings one."""
        rows, states = self._rows, self._rows.columns[SampleBatch.STATE_IN]
        for serial in range(rows.added - count, rows.added):
            if states[serial % rows.capacity] is not None:
                serials, first, at = self._episodes.place_of(serial)
                near = self._stored(serials, range(max(first, at - self._length // 2), at))
                if len(near) > 1:
                    states[serials[near[-1]] % rows.capacity] = None

    def _window(self, place: Place, weight: float, rng: np.random.Generator) -> _Window | None:
        """Returns a sequence with the drawn row in it, or None if its state has been replaced."""
        (serials, first, at), length, burn_in = place, self._length, self._burn_in
        lowest = max(first, at - burn_in - length + 1)
        if states := self._stored(serials, range(lowest, at - burn_in + 1)):
            state = states[rng.integers(len(states))]
            start = state + burn_in
        elif states := self._stored(serials, range(first, lowest))[-1:]:  # They are far apart.
            state, start = states[0], at - length + 1
        elif states := self._stored(serials, range(lowest, at + 1))[:1]:  # The episode is young.
            state, start = states[0], at - (at - states[0]) % length
        else:
            return None
        return _Window(serials, state, start, min(start + length, len(serials)), weight)

    def _windows(
        self, drawn: np.ndarray, weights: np.ndarray, rng: np.random.Generator
    ) -> list[_Window]:
        """Returns sequences with as many rows in all as were drawn."""
        order, rows = rng.permutation(len(drawn)), self._rows
        spare = ((rng.integers(rows.oldest, rows.added), 1.0) for _ in range(100 * len(drawn)))
        windows, left = [], len(drawn)
        for serial, weight in itertools.chain(
            zip(drawn[order], weights[order], strict=True), spare
        ):
            if window := self._window(self._episodes.place_of(int(serial)), weight, rng):
                windows.append(window._replace(stop=min(window.stop, window.start + left)))
                if (left := left - (window.stop - window.start)) <= 0:
                    return windows
        raise ConfigError(
            "The replay buffer has too few rows with a stored state to draw sequences from. "
            "Raise 'buffer_size'."
        )

    def read(
        self, drawn: np.ndarray, weights: np.ndarray, n_step: int, gamma: float, rng: Any
    ) -> tuple[dict[str, Nest], np.ndarray, np.ndarray]:
        """Returns the sequences' columns, and their rows' serial numbers and importance weights."""
        windows, rows = self._windows(drawn, weights, rng), self._rows
        lengths = np.array([window.stop - window.start for window in windows])
        serials = np.concatenate([w.serials[w.start : w.stop] for w in windows])
        columns, starts = rows.read(serials, n_step, gamma), lengths.cumsum() - lengths
        for name in (SampleBatch.STATE_IN, CONTEXT):
            columns[name] = np.full(len(serials), None)
        with_states = np.array([window.serials[window.state] for window in windows])
        states = rows.columns[SampleBatch.STATE_IN][with_states % rows.capacity]
        columns[SampleBatch.STATE_IN][starts] = states
        columns[CONTEXT][starts] = self._contexts(windows, n_step)
        columns[SampleBatch.SEGMENT_END] = np.roll(np.isin(np.arange(len(serials)), starts), -1)
        weights = np.array([window.weight for window in windows], np.float32)
        return columns, serials, (weights / weights.max()).repeat(lengths)

    def _contexts(self, windows: list[_Window], n_step: int) -> list[dict[str, Any]]:
        spans = [w.serials[w.state : w.stop + n_step] for w in windows]
        read = self._rows.read(np.concatenate(spans), 1, 1.0)
        names, contexts, start = [name for name in _INPUTS if name in read], [], 0
        for window, span in zip(windows, spans, strict=True):
            stop = start + len(span)
            inputs = {name: take_rows(read[name], slice(start, stop)) for name in names}
            if is_short := len(span) < window.stop + n_step - window.state:
                after = {n: take_rows(read[_INPUTS[n]], slice(stop - 1, stop)) for n in names}
                inputs = concat_columns([inputs, after])
            sizes = {"burn_in": window.start - window.state, "length": len(span) + is_short}
            usual = self._burn_in + self._length + n_step
            contexts.append({"inputs": inputs, **sizes, "usual_length": usual})
            start = stop
        return contexts
