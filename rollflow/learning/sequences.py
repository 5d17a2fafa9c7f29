"""Running a model with memory on whole sequences, for a loss that sees only its own rows.

The model gets a padded grid: each sequence that the minibatch touches, from its stored state. Its
outputs for the minibatch's rows are then picked out. So no loss has to know about padding.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rollflow.batches import SampleBatch
from rollflow.batches.columns import concat_columns, take_rows
from rollflow.batches.replay.sequences import CONTEXT
from rollflow.batches.returns import N_STEPS
from rollflow.core.arrays import Array, is_tensor, like, namespace, to_numpy
from rollflow.core.nests import Nest, map_leaves
from rollflow.learning.minibatches import Minibatch, capacity_for
from rollflow.learning.placement import shard_sizes
from rollflow.models.recurrence import run_step
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor

GRID = "sequence_grid"
_SEQUENCE_OF_ROW, _SPANS, _STATES = "sequence_of_row", "sequence_spans", "sequence_states"
_INPUTS, _STEP_OF_ROW = "sequence_inputs", "sequence_step"


def stacked_states(states: Sequence[Sequence[Array]]) -> list[Array]:
    """Stacks each part of these states: on a device, if any of them is on one."""
    tensor = next((state[0] for state in states if is_tensor(state[0])), None)
    if tensor is not None:
        states = [s if is_tensor(s[0]) else [like(part, tensor) for part in s] for s in states]
    return [namespace(tensor).stack(parts) for parts in zip(*states, strict=True)]


class Sequences:
    """A batch's sequences. Each begins at a row that has a `state_in`."""

    def __init__(self, batch: SampleBatch, num_states: int) -> None:
        if SampleBatch.STATE_IN not in batch:
            raise ValueError("A policy with memory learns from its own samples, with 'state_in'.")
        self.lengths = batch[SampleBatch.SEQ_LENS]
        self.starts = self.lengths.cumsum() - self.lengths
        needed = self._rows_that_need_a_state(batch)
        if missing := [row for row in needed if batch[SampleBatch.STATE_IN][row] is None]:
            raise ValueError(
                f"Row {missing[0]} has been parted from the rows before it, and has no stored "
                "state. A policy with memory needs whole sequences: cut batches by 'seq_lens'."
            )
        self._states = stacked_states(batch[SampleBatch.STATE_IN][self.starts])[:num_states]
        self._of_row = np.arange(len(self.lengths)).repeat(self.lengths)

    def _rows_that_need_a_state(self, batch: SampleBatch) -> np.ndarray:
        return np.flatnonzero(np.roll(to_numpy(batch.segment_ends()), 1))

    def columns(self, normalize: Callable[[Nest], Nest]) -> dict[str, Nest]:
        """The arrays that `SequenceModel` needs on the learner's devices."""
        spans = np.stack([self.starts, self.lengths], 1)
        return {_SEQUENCE_OF_ROW: self._of_row, _SPANS: spans, _STATES: tuple(self._states)}

    def grid_for(self, minibatches: Sequence[np.ndarray], towers: int, longest: int) -> np.ndarray:
        """An array of the padded grid's shape, rounded up because each shape is compiled."""
        cuts = ((rows, np.cumsum(shard_sizes(len(rows), towers))[:-1]) for rows in minibatches)
        shards = (shard for rows, at in cuts for shard in np.split(self._of_row[rows], at))
        most = max(np.count_nonzero(np.diff(shard)) + 1 for shard in shards)
        return np.zeros((1, *self._grid_shape(int(most), longest)), bool)

    def _grid_shape(self, sequences: int, longest: int) -> tuple[int, int]:
        steps = int(self.lengths.max())
        return capacity_for(sequences), max(min(capacity_for(steps), longest), steps)

    def run_all(self, run: Callable[..., Any], inputs: Mapping[str, Nest]) -> tuple[Any, Any]:
        """Returns the distribution inputs and values of every row."""
        steps = np.arange(self.lengths.max())
        grid = self.starts[:, None] + np.minimum(steps, self.lengths[:, None] - 1)
        outputs, values, *_ = run(take_rows(dict(inputs), grid.ravel()), self._states, self.lengths)
        real = np.flatnonzero(steps < self.lengths[:, None])
        return take_rows(outputs, real), None if values is None else take_rows(values, real)


class ReplayedSequences(Sequences):
    """Sequences from a replay buffer. The model also runs on the steps before and after each."""

    def __init__(self, batch: SampleBatch, num_states: int) -> None:
        super().__init__(batch, num_states)
        self._contexts = batch[CONTEXT][self.starts]

    def _rows_that_need_a_state(self, batch: SampleBatch) -> np.ndarray:
        # Not by `dones`, which an n-step row takes from a later step.
        return np.flatnonzero(
            np.roll(batch[SampleBatch.SEGMENT_END], 1) | (np.arange(batch.count) == 0)
        )

    def columns(self, normalize: Callable[[Nest], Nest]) -> dict[str, Nest]:
        inputs = concat_columns([context["inputs"] for context in self._contexts])
        inputs[SampleBatch.OBS] = normalize(inputs[SampleBatch.OBS])
        lengths, burn_ins = np.array([[c["length"], c["burn_in"]] for c in self._contexts]).T
        return super().columns(normalize) | {
            _INPUTS: inputs,
            _SPANS: np.stack([lengths.cumsum() - lengths, lengths], 1),
            _STEP_OF_ROW: np.arange(len(self._of_row)) + (burn_ins - self.starts)[self._of_row],
        }

    def _grid_shape(self, sequences: int, longest: int) -> tuple[int, int]:
        # Short sequences put their number just over a power of two, so that would waste half.
        room = capacity_for(sequences)
        room = 3 * room // 4 if sequences <= 3 * room // 4 else room
        return room, max(max(c["length"], c["usual_length"]) for c in self._contexts)


def sequences_of(batch: SampleBatch, num_states: int) -> Sequences:
    return (ReplayedSequences if CONTEXT in batch else Sequences)(batch, num_states)


class SequenceModel:
    """The `model` that a loss gets when the real one has a memory. It forwards other attributes."""

    def __init__(self, model: Any, batch: Minibatch) -> None:
        self._model, self._batch = model, batch
        _, room, steps = batch.whole(GRID).shape
        sequences = batch[_SEQUENCE_OF_ROW]
        changes = ops.to_int(sequences != ops.concat([sequences[:1], sequences[:-1]]))
        grid_rows = ops.cumsum(changes)
        # A row of the grid that is not needed runs the first sequence again, and nothing reads it.
        in_grid_row = ops.to_int(grid_rows[None] == ops.arange(grid_rows, room)[:, None])
        chosen = ops.max_last(in_grid_row * sequences[None])
        starts, self._lengths = ops.unstack(ops.take_rows(batch.whole(_SPANS), chosen), 1)
        late = ops.minimum(ops.arange(grid_rows, steps)[None], self._lengths[:, None] - 1)
        source = batch.whole(_INPUTS).__getitem__ if _INPUTS in batch else batch.whole
        self.grid = _OnGrid(batch, source, ops.reshape(starts[:, None] + late, (-1,)))
        """The model's input columns, for `num_sequences` of the same length one after another."""
        self.num_sequences, self._starts = room, starts
        if _STEP_OF_ROW in batch:
            self._places = grid_rows * steps + batch[_STEP_OF_ROW]
        else:
            self._places = grid_rows * steps + batch.indices - ops.take_rows(starts, grid_rows)
        self._state = [ops.take_rows(part, chosen) for part in batch.whole(_STATES)]
        self._runs: dict[int, tuple[Any, Any]] = {}

    def __call__(self, batch: Mapping[str, Any], *_: Any) -> tuple[Tensor, list[Tensor]]:
        if batch is not self._batch:
            raise ValueError(
                "A model with memory runs on whole sequences: call model(train_batch)."
            )
        inputs, _ = self._model(self.grid, self._state, self._lengths)
        return self.rows_of(inputs), []

    def value_function(self) -> Tensor:
        return self.rows_of(self._model.value_function())

    def rows_of(self, padded: Tensor) -> Tensor:
        """The minibatch's rows of anything that the model computed for its grid."""
        return ops.take_rows(padded, self._places)

    def next_rows_of(self, padded: Tensor) -> Tensor:
        """Like `rows_of`, at the step of each replayed row's `new_obs`."""
        if _STEP_OF_ROW not in self._batch:
            raise ValueError("With a memory, only a batch from a replay buffer has next steps.")
        steps = self._batch[N_STEPS] if N_STEPS in self._batch else 1  # noqa: SIM401
        return ops.take_rows(padded, self._places + steps)

    def first_rows(self, name: str) -> Tensor:
        """A column of the sampled batch, at the row with which each sequence begins."""
        return ops.take_rows(self._batch.whole(name), self._starts)

    def padded_outputs(self, run_with: Callable[..., Any], weights: Any) -> tuple[Any, ...]:
        """The outputs and values of the whole grid, by a backend's `run_with`. It runs once."""
        if id(weights) not in self._runs:
            run = functools.partial(run_step, self._model, (self.grid, self._state, self._lengths))
            self._runs[id(weights)] = weights, run_with(self._model, weights or {}, run)[:2]
        return self._runs[id(weights)][1]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


class _OnGrid(Mapping[str, Any]):
    def __init__(self, batch: Minibatch, source: Callable[[str], Nest], grid: Tensor) -> None:
        self._batch, self._source, self._grid = batch, source, grid

    def __getitem__(self, name: str) -> Any:
        return map_leaves(lambda x: ops.take_rows(x, self._grid), self._source(name))

    def __contains__(self, name: object) -> bool:
        return name in self._batch

    def __iter__(self) -> Iterator[str]:
        return iter(self._batch)

    def __len__(self) -> int:
        return int(self._grid.shape[0])
