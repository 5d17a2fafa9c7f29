"""The TensorFlow updater. Compiled and on one tower, all of a call's steps are one XLA program."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from rollflow.backends.backend import FEWEST_WEIGHTS_FOR_THREADS
from rollflow.backends.tf2 import devices, randomness
from rollflow.backends.tf2.buffers import TFBuffer
from rollflow.backends.tf2.flat_weights import FlatWeights
from rollflow.backends.tf2.optimizers import UsersOptimizer
from rollflow.backends.tf2.state import watch_values
from rollflow.backends.tf2.steps import Report, State, Steps, Work, xla
from rollflow.core.errors import ConfigError
from rollflow.core.nests import Arrays
from rollflow.core.notices import logger
from rollflow.learning.compile_schedule import MOST_COMPILATIONS
from rollflow.learning.device_buffer import DeviceBuffer
from rollflow.learning.minibatches import capacity_for
from rollflow.learning.placement import Placement, shard_sizes
from rollflow.learning.statistics import Layout, Packed, Updates
from rollflow.learning.updater import NonFiniteGradient, Updater

_FEWEST_STEPS_PER_PROGRAM = 64


class _Outcome(NamedTuple):
    """What some steps leave on the devices. Each tensor has at least a row for each step."""

    steps: int
    rows: list[int]
    layouts: dict[int, Layout]
    norms: tf.Tensor
    reports: list[Report]


class _Program(NamedTuple):
    """An eager or compiled function of `(state, works, step)`, and its statistics' layouts."""

    call: Callable[..., Any]
    layouts: dict[int, Layout]

    def run(self, state: State, works: list[Work], at: int, steps: int = 1) -> tuple[Any, _Outcome]:
        result, norms, reports = self.call(state, works, tf.constant(at, tf.int64))
        rows = [work.rows.shape[1] for work in works]
        return result, _Outcome(steps, rows, dict(self.layouts), norms, reports)


class TFUpdater(Updater):
    """Works on copies of the variables, and assigns them once a whole call has succeeded."""

    buffer_class = TFBuffer
    users_optimizer_class = UsersOptimizer
    devices_for = staticmethod(devices.for_towers)

    def place(self, placement: Placement) -> None:
        """Moves the updates. Variables cannot move, so the model still acts where it was made."""
        if not self._is_built_in and devices.for_towers(placement)[0] != self.device:
            raise ConfigError("A Keras optimizer cannot move. Set 'num_gpus' in the config.")
        super().place(placement)

    def _adopt_weights(self) -> None:
        self._train_on(weights := FlatWeights(self._model, self.device, self._trains))
        self._steps = Steps(
            weights, self._optimizer, self._loss, self._hyper, self._groups, self._devices
        )
        self._apply = xla(self._steps.apply) if self._schedule.setting else self._steps.apply
        # On a CPU, XLA's convolutions and large products are slower than TensorFlow's own.
        has_convolutions = any(len(shape) > 2 for shape in weights.layout.shapes.values())
        is_large = has_convolutions or sum(weights.layout.sizes) >= FEWEST_WEIGHTS_FOR_THREADS
        self._uses_xla = not (is_large and "CPU" in self.device)
        is_loop = len(self._devices) == 1 and self._uses_xla and not has_convolutions
        self._kind = "loop" if is_loop else "step"
        self._not_halted = devices.upload(False, self.device)

    def train(self, minibatches: Sequence[np.ndarray], buffer_index: int) -> Updates:
        buffer, full_size = self._buffers[buffer_index], len(minibatches[0])

        def size_and_mode(rows: np.ndarray) -> tuple[int, bool]:
            return len(rows), self._schedule.is_due(len(rows), full_size)

        outcomes = []
        with self._training() as state:
            for (_, is_due), alike in itertools.groupby(minibatches, size_and_mode):
                works = self._works(buffer, rows := np.stack(list(alike)))
                compiled = self._program(self._kind, state, buffer, works) if is_due else None
                if compiled and self._kind == "loop":
                    state, outcome = compiled.run(state, works, len(rows), steps=len(rows))
                    outcomes.append(outcome)
                    continue
                program = compiled or self._eager(buffer, self._steps.apply)
                for step in range(len(rows)):
                    state, outcome = program.run(state, works, step)
                    outcomes.append(outcome)
            updates = self._on_host(outcomes)
            self._commit(state, updates)
        return updates

    def _works(self, buffer: DeviceBuffer, rows: np.ndarray) -> list[Work]:
        """Returns each tower's share of the minibatches. It crosses to the device in one copy."""
        sizes = shard_sizes(rows.shape[1], len(self._devices))
        room = 1 if len(rows) == 1 else max(capacity_for(len(rows)), _FEWEST_STEPS_PER_PROGRAM)
        padded = np.zeros((room, rows.shape[1]), np.int64)
        padded[: len(rows)] = rows
        shares = np.split(padded, np.cumsum(sizes)[:-1], axis=1)
        shared = np.array([*self._hyper.numbers().values()], np.float32), randomness.new_seed()
        return [
            Work(columns, *(devices.upload(array, device) for array in (share, *shared)))
            for share, device, columns in zip(shares, self._devices, buffer.columns, strict=False)
        ]

    def _eager(self, buffer: DeviceBuffer, apply: Callable[..., Any] | None) -> _Program:
        """Returns one eager step, which loads a column when the loss first reads it."""
        towers = [
            partial(self._steps.gradients, t, buffer.names, column=partial(buffer.column, tower=t))
            for t in range(len(self._devices))
        ]
        return _Program(partial(self._steps.step, towers, apply), self._steps.layouts)

    def _program(
        self, kind: str, state: State, buffer: DeviceBuffer, works: list[Work]
    ) -> _Program | None:
        """Returns a compiled program, compiling it if need be, or None to run eagerly."""

        def key() -> Any:
            shapes = tuple(tuple(work.rows.shape) for work in works)
            return kind, shapes, buffer.signature, tuple(self._hyper)

        def watch() -> Any:
            return watch_values(self._model, lambda: self._eager(buffer, None).run(state, works, 0))

        def build() -> _Program:
            rows = sum(work.rows.shape[1] for work in works)
            logger.info("Compiling the learner for minibatches of %d rows.", rows)
            call = self._steps.program(kind, buffer.names, state, works, self._uses_xla)
            # XLA compiles on the first call, and only then refuses an operation that it lacks.
            with self._optimizer.transaction(keep=False):
                call(state, works, tf.zeros((), tf.int64))
            return _Program(call, dict(self._steps.layouts))

        found = self._compiled.traces.get(key())
        return found or self._compiled.add(key, watch, build, MOST_COMPILATIONS)

    def host_gradients(self, rows: np.ndarray, buffer_index: int) -> tuple[Arrays, Updates]:
        buffer = self._buffers[buffer_index]
        with self._training() as state:
            works = self._works(buffer, rows[None])
            is_due = self._schedule.is_due(len(rows), len(rows))
            compiled = self._program("gradient", state, buffer, works) if is_due else None
            program = compiled or self._eager(buffer, None)
            (gradient, untrained), outcome = program.run(state, works, 0)
            if untrained:
                self._weights.write(state.flat, untrained)
        return self._weights.layout.split(gradient.numpy()), self._on_host([outcome])

    def apply_host_gradients(self, gradients: Mapping[str, np.ndarray]) -> None:
        with self._training() as state:
            gradient = self._weights.upload(self._weights.layout.join(gradients, "gradients"))
            scalars = self._weights.upload(np.array([*self._hyper.numbers().values()], np.float32))
            self._commit(self._apply(state, gradient, scalars)[0], Updates())

    @contextlib.contextmanager
    def _training(self) -> Iterator[State]:
        """Catches up with changes to the model, and yields the state to start from."""
        if not self._weights.are_current():
            self._adopt_weights()
        self._compiled.drop_if_stale()
        with tf.device(self.device), self._optimizer.transaction():
            flat, untrained = self._weights.read()
            yield State(flat, untrained, list(self._optimizer.tensors), self._not_halted)

    def _commit(self, state: State, updates: Updates) -> None:
        if state.halted:
            raise NonFiniteGradient(updates.non_finite())
        self._weights.write(state.flat, state.untrained)
        self._optimizer.tensors = state.moments

    def _on_host(self, outcomes: Sequence[_Outcome]) -> Updates:
        updates = Updates(self._groups.norm_names)
        for steps, rows, layouts, norms, reports in outcomes:
            towers = []
            for tower, report in enumerate(reports):
                values, errors = (np.atleast_2d(tensor.numpy())[:steps] for tensor in report)
                towers.append(Packed(layouts[tower], values, errors if errors.size else None))
            updates.add(towers, rows, np.atleast_2d(norms.numpy())[:steps])
        return updates

    def get_state(self) -> dict[str, Any]:
        return {**super().get_state(), "seeds": [np.array(seed) for seed in self._weights.seeds]}

    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state(state)
        for variable, saved in zip(self._weights.seeds, state.get("seeds", ()), strict=False):
            variable.assign(saved)
