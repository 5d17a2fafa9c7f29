"""Compiles a gradient step, backward pass included, into one call."""

import contextlib
import itertools
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollflow.backends.torch.compiled import Compiled, check_agreement, copies, span, tracing
from rollflow.backends.torch.fx_graphs import FxGraph
from rollflow.backends.torch.native.program import Program
from rollflow.backends.torch.native.tracing import Trace
from rollflow.backends.torch.towers import Tower
from rollflow.backends.torch.weights import call_with
from rollflow.core.nests import leaves, with_leaves
from rollflow.core.notices import logger
from rollflow.learning.device_buffer import DeviceBuffer
from rollflow.learning.minibatches import Minibatch
from rollflow.learning.statistics import Layout, Packed


class Job(NamedTuple):
    """One call of `function` on some rows of a buffer, on one tower.

    `function` takes `updated`, the trained weights and a minibatch, and returns a tensor and
    statistics. `updated` holds the tensors that it may write to, starting with the flat weights.
    """

    function: Callable[[Sequence[Tensor], Sequence[Tensor], Minibatch], tuple[Tensor, Packed]]
    tower: Tower
    updated: Sequence[Tensor]
    buffer: DeviceBuffer
    rows: Any
    threads: int = 1
    """How many a step in C may use."""

    def minibatch(self) -> Minibatch:
        buffer, index = self.buffer, self.tower.index
        return Minibatch(buffer.names, lambda name: buffer.column(name, index), self.rows)

    def inputs(self) -> list[Tensor]:
        """Returns the arguments of the compiled call."""
        columns = self.buffer.tensors[self.tower.index]
        return [self.rows, *self.updated, *self.tower.untrained.values(), *columns]

    def key(self) -> Hashable:
        """Equal for two jobs if one compiled step serves both."""
        return self.function, self.tower.index, self.rows.shape[0], self.buffer.signature


class CompiledStep(Compiled):
    """A job's function, compiled for every job with the same key."""

    draws_random_numbers: bool

    @abstractmethod
    def run(self, job: Job) -> tuple[Tensor, Packed]:
        """Returns what the job's function would."""

    def _traced(self, job: Job, rows: Tensor, *tensors: Tensor) -> list[Tensor]:
        """Runs the job's function on stand-ins for `job.inputs()`."""
        inputs, source = iter(tensors), job.tower.source
        updated = list(itertools.islice(inputs, len(job.updated)))
        weights = source.leaves_of(updated[0])
        stand_ins = weights | {name: next(inputs) for name in job.tower.untrained}
        columns = {
            name: with_leaves(column, [next(inputs) for _ in leaves(column)])
            for name, column in job.buffer.columns[job.tower.index].items()
        }
        minibatch = Minibatch(job.buffer.names, columns.__getitem__, rows)
        (result, statistics), replaced = call_with(
            source.model, stand_ins, lambda: job.function(updated, [*weights.values()], minibatch)
        )
        if replaced:
            raise RuntimeError("the model replaces a buffer instead of changing it in place")
        self._layout: Layout = statistics.layout
        td_error = [] if statistics.td_error is None else [statistics.td_error]
        return [result, statistics.values, *td_error]


@contextlib.contextmanager
def _tracing(job: Job) -> Iterator[None]:
    with job.tower.hyper.reading(job.tower.scalars, tracing=True), tracing(job.tower.device):
        yield


def _check_not_captured(inputs: Sequence[Tensor], captured: Iterable[Any]) -> None:
    """Raises if one of the `captured` storages is that of an input."""
    addresses = {tensor.untyped_storage().data_ptr() for tensor in inputs if tensor.numel()}
    if any(storage.data_ptr() in addresses for storage in captured):
        raise RuntimeError("it reaches a weight through a reference kept outside the model")


def _check_apart(job: Job) -> None:
    tensors = [t for t in (*job.updated, *job.tower.untrained.values()) if t.numel()]
    spans = sorted((t.data_ptr(), t.data_ptr() + span(t) * t.element_size()) for t in tensors)
    if any(start < stop for (_, stop), (start, _) in itertools.pairwise(spans)):
        raise RuntimeError("two of the model's weights or buffers share memory")


class NativeStep(CompiledStep):
    """A step in plain C, for a small model on the CPU. Unless it `waits`, it is only started."""

    def __init__(self, job: Job, waits: bool = True) -> None:
        self._rows = job.rows.clone()
        self._row_indices = self._rows.numpy()
        _check_apart(job)
        examples = copies(job.inputs())
        with _tracing(job):
            trace = Trace(lambda *tensors: self._traced(job, *tensors), examples)
        _check_not_captured(job.inputs(), (trace.storages[buffer] for buffer in trace.captured))
        self._program = Program(trace, examples)
        self.calls_torch = self.draws_random_numbers = bool(self._program.torch_calls)
        self._watch(trace.outside)
        if waits:
            self._program.wait()
            self._check_against(job, [result.detach().numpy() for result in trace.results])

    def _check_against(self, job: Job, expected: Sequence[np.ndarray]) -> None:
        """Runs once on copies, and raises unless the result and the loss are about PyTorch's."""
        self._program.bind(copies(job.inputs()))
        with _tracing(job):
            self._program.run()
        own = self._program.outputs
        check_agreement([own[0], own[1][0]], [expected[0], expected[1][0]])

    def run(self, job: Job) -> tuple[Tensor, Packed]:
        results, statistics = self.run_each(job, [job.rows.numpy()])
        _, values, errors = statistics
        td_error = None if errors is None else torch.from_numpy(errors[0])
        packed = Packed(self._layout, torch.from_numpy(values[0]), td_error)
        return torch.from_numpy(results[0]), packed

    def run_each(self, job: Job, minibatches: Sequence[np.ndarray]) -> tuple[np.ndarray, Packed]:
        """Runs the job on each array of rows in turn. Returns arrays with a row for each."""
        inputs, program = job.inputs(), self._program
        inputs[0] = self._rows
        program.bind(inputs)
        stacked = [np.empty((len(minibatches), *x.shape), x.dtype) for x in program.outputs]
        pairs = list(zip(stacked, program.outputs, strict=True))
        for step, rows in enumerate(minibatches):
            self._row_indices[:] = rows
            program.run(job.threads)
            for results, output in pairs:
                results[step] = output
        return stacked[0], Packed(self._layout, stacked[1], stacked[2] if stacked[2:] else None)


class GraphStep(CompiledStep):
    """A step as an FX graph, for GPUs, convolutions and large models."""

    def __init__(self, job: Job, with_inductor: bool) -> None:
        if with_inductor:
            logger.info("Compiling the learner for minibatches of %d rows.", len(job.rows))
        # The rows are a slice, whose place must not become part of the code.
        self._rows = job.rows.clone()
        examples = job._replace(rows=self._rows).inputs()
        _check_apart(job)
        with _tracing(job):
            graph = FxGraph(lambda *tensors: self._traced(job, *tensors), examples)
            _check_not_captured(examples, (tensor.untyped_storage() for tensor in graph.outside))
            self._call = graph.compiled(with_inductor)
        self._watch(graph.outside)
        self.draws_random_numbers = graph.draws_random_numbers

    def run(self, job: Job) -> tuple[Tensor, Packed]:
        result, values, *td_error = self._call(self._rows.copy_(job.rows), *job.inputs()[1:])
        return result, Packed(self._layout, values, td_error[0] if td_error else None)
