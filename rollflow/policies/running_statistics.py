"""When the running statistics of a user's model, such as batch norm's, see a batch."""

import contextlib
from collections.abc import Iterator

from rollflow.batches.columns import take_rows
from rollflow.batches.sample_batch import SampleBatch
from rollflow.policies.model_runner import ModelRunner


class RunningStatistics:
    """Shows a model each trained row once in training mode, after all the updates on its batch.

    Waiting for the last update means that every minibatch is seen as it was sampled.
    """

    def __init__(self, runner: ModelRunner, frozen: tuple[str, ...]) -> None:
        self._runner, self._frozen = runner, frozen
        self._is_deferring = False
        self.pending: tuple[SampleBatch, int] | None = None
        """A batch that they have yet to see, and the size of its minibatches."""

    @contextlib.contextmanager
    def deferred(self, batch: SampleBatch, minibatch_size: int) -> Iterator[None]:
        """For updates on some of a batch. `update` does nothing within it, and `flush` follows."""
        if self.pending and self.pending[0] is not batch:
            self.flush()
        self._is_deferring = True
        try:
            yield
        finally:
            self._is_deferring = False
        if self._runner.buffers:
            self.pending = self.pending or (batch, minibatch_size)

    def flush(self) -> None:
        """Leaves the model in evaluation mode, with the pending batch seen."""
        self._runner.backend.state.eval_mode(self._runner.model)
        if self.pending and not self._is_deferring:
            pending, self.pending = self.pending, None
            self.update(*pending)

    def update(self, batch: SampleBatch, minibatch_size: int) -> None:
        runner, buffers = self._runner, self._runner.buffers
        # One row alone has no variance.
        if not buffers or self._is_deferring or batch.count < 2 or not buffers.may_move():
            return
        if runner.recurrence:
            buffers.update(lambda: runner.outputs(batch), self._frozen)
            return
        run, obs = runner.eager_function(), runner.normalize(batch[SampleBatch.OBS])
        # Neighbouring rows are alike, so each part takes its rows from all over the batch.
        parts = max(batch.count // max(minibatch_size, 2), 1)
        each = [slice(first, None, parts) for first in range(parts)]
        buffers.update(lambda: [run(take_rows(obs, rows)) for rows in each], self._frozen)
