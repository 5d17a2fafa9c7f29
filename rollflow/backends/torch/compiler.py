"""A learner's compiled steps: one for each part, tower and shape, made when first asked for."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from rollflow.backends.torch import devices, state, tracing
from rollflow.backends.torch.buffers import DeviceBuffer
from rollflow.backends.torch.towers import FlatWeights, Tower
from rollflow.core.nests import leaves, with_leaves
from rollflow.core.notices import logger
from rollflow.learning.compile_schedule import (
    MOST_COMPILATIONS,
    say_it_runs_eagerly,
    why_compiling_failed,
)
from rollflow.learning.hyper import Hyper
from rollflow.learning.minibatches import Minibatch
from rollflow.learning.statistics import Layout, Packed
from rollflow.learning.updater import Objective
from rollflow.models.python_values import PythonValues

Part = Callable[[Sequence[Tensor], Sequence[Tensor], Minibatch], tuple[Tensor, Packed]]
"""Takes the tensors that it updates (the flat weights first), the weights, and a minibatch."""


class Job(NamedTuple):
    """A part of a step, to be run on some rows on one tower."""

    part: Part
    tower: Tower
    updated: Sequence[Tensor]
    buffer: DeviceBuffer
    rows: Tensor

    def minibatch(self) -> Minibatch:
        buffer, index = self.buffer, self.tower.index
        return Minibatch(buffer.names, lambda name: buffer.column(name, index), self.rows)

    def inputs(self) -> list[Tensor]:
        columns = self.buffer.tensors[self.tower.index]
        return [self.rows, *self.updated, *self.tower.untrained.values(), *columns]

    def key(self) -> Hashable:
        return self.part, self.tower.index, self.rows.shape, self.buffer.signature


class CompiledStep(NamedTuple):
    function: tracing.Compiled
    layout: Layout

    def run(self, job: Job) -> tuple[Tensor, Packed]:
        result, values, *td_error = self.function.call(*job.inputs())
        return result, Packed(self.layout, values, td_error[0] if td_error else None)


class Compiler:
    def __init__(
        self, model: nn.Module, objective: Objective, hyper: Hyper, untraceable: str | None
    ) -> None:
        self._model = model
        self._objective = objective
        self._hyper = hyper
        self._untraceable = untraceable
        self._steps: dict[Hashable, CompiledStep] = {}
        self._compiled_per_tower: dict[int, int] = {}

    @property
    def compilations(self) -> int:
        return sum(self._compiled_per_tower.values())

    def start_over(self, weights: FlatWeights) -> None:
        self._weights = weights
        self._steps.clear()

    def follow_model(self) -> None:
        """Users change a model between updates, and a compiled step would not notice."""
        if self._steps:
            self._check_values()

    def _check_values(self) -> None:
        if changed := self._traced_values.changed():
            self._untraceable = f"the model's {changed} changes; keep it in a buffer"
            self._steps.clear()

    def step_for(self, job: Job) -> CompiledStep | None:
        """None if it has to run eagerly."""
        if (found := self._steps.get(job.key())) is not None:
            return found
        done = self._compiled_per_tower.get(job.tower.index, 0)
        if self._untraceable is None:
            self._try_the_loss(job)
            if job.key() in self._steps:
                return self._steps[job.key()]
            if not tracing.has_cpp_compiler():
                self._untraceable = "no C++ compiler was found (install g++, or set CXX)"
            elif done >= MOST_COMPILATIONS:
                self._untraceable = "its weights or the shapes of its batches keep changing"
        if self._untraceable is None:
            logger.info("Compiling the learner for minibatches of %d rows.", len(job.rows))
            try:
                self._steps[job.key()] = self._compile(job)
                self._compiled_per_tower[job.tower.index] = done + 1
                return self._steps[job.key()]
            except Exception as error:
                self._untraceable = why_compiling_failed(error)
        say_it_runs_eagerly(self._untraceable)
        return None

    def _try_the_loss(self, job: Job) -> None:
        """Loads the columns that it reads, and finds the Python values that a trace freezes."""

        def run() -> None:
            job.tower.run(lambda: self._objective(job.minibatch()))

        buffers = state.get_buffers(self._model)
        with devices.generators_kept([job.tower.device]):
            self._traced_values = PythonValues(lambda: state.traced_values(self._model), run)
        state.set_weights(self._model, buffers)
        self._check_values()

    def _compile(self, job: Job) -> CompiledStep:
        layouts: list[Layout] = []

        def traced(rows: Tensor, *tensors: Tensor) -> list[Tensor]:
            inputs = iter(tensors)
            updated = list(itertools.islice(inputs, len(job.updated)))
            weights = self._weights.leaves_of(updated[0])
            stand_ins = weights | {name: next(inputs) for name in job.tower.untrained}
            columns = {
                name: with_leaves(column, [next(inputs) for _ in leaves(column)])
                for name, column in job.buffer.columns[job.tower.index].items()
            }
            minibatch = Minibatch(job.buffer.names, columns.__getitem__, rows)
            (result, statistics), replaced = tracing.call_with(
                self._model, stand_ins, lambda: job.part(updated, list(weights.values()), minibatch)
            )
            if replaced:
                raise RuntimeError("the model replaces a buffer instead of changing it in place")
            layouts.append(statistics.layout)
            td_error = [] if statistics.td_error is None else [statistics.td_error]
            return [result, statistics.values, *td_error]

        # The rows are a slice, whose offset must not become part of the code.
        examples = job._replace(rows=job.rows.clone()).inputs()
        with self._hyper.reading(job.tower.scalars, tracing=True):
            function = tracing.compile_function(traced, examples)
        return CompiledStep(function, layouts[0])
