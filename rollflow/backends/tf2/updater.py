"""The TensorFlow learner. Compiled and on one tower, all of a call's steps are one XLA program."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from rollflow.backends.tf2 import compiler, devices, randomness
from rollflow.backends.tf2.buffers import DeviceBuffer
from rollflow.backends.tf2.models import PolicyModel
from rollflow.backends.tf2.optimizers import BuiltInOptimizer, UsersOptimizer
from rollflow.backends.tf2.steps import Parts, Report, State, Work
from rollflow.backends.tf2.weights import FlatWeights
from rollflow.core.errors import ConfigError
from rollflow.core.nests import Arrays, Nest
from rollflow.core.settings import Config
from rollflow.learning.compile_schedule import CompileSchedule
from rollflow.learning.hyper import Hyper
from rollflow.learning.minibatches import capacity_for
from rollflow.learning.placement import Placement, shard_sizes
from rollflow.learning.statistics import Layout, Packed, Updates
from rollflow.learning.update_rules import update_rule
from rollflow.learning.updater import NonFiniteGradient, Objective, restore_optimizer
from rollflow.learning.weight_groups import Groups, WeightGroup

_FEWEST_STEPS_PER_PROGRAM = 64


class _Steps(NamedTuple):
    """What some updates leave on the devices. Each tensor has at least a row for each."""

    steps: int
    rows: list[int]
    layouts: list[Layout]
    norms: tf.Tensor
    reports: list[Report]


class TFUpdater:
    """It works on copies of the variables, and assigns them once a whole call has succeeded."""

    def __init__(
        self,
        model: PolicyModel,
        objective: Objective,
        untraceable: str | None,
        hyper: Hyper,
        config: Config,
        optimizer: Any,
        groups: Sequence[WeightGroup] = (),
    ) -> None:
        self._model = model
        self._objective = objective
        self._hyper = hyper
        self._grouping = groups, config["grad_clip"]
        self._compiles = config["compile"] is not False
        self._devices = devices.for_towers(Placement.for_policy(config))
        self._weights = FlatWeights(model)
        with tf.device(self._devices[0]):
            self._optimizer: BuiltInOptimizer | UsersOptimizer = (
                BuiltInOptimizer(self._weights, update_rule(config), self._devices[0])
                if optimizer is None
                else UsersOptimizer(self._weights, hyper, optimizer, config["lr"])
            )
        self._buffers: dict[int, DeviceBuffer] = {}
        self._schedule = CompileSchedule(config)
        self._compiler = compiler.Compiler(model, untraceable)
        self._build_parts()

    @property
    def compilations(self) -> int:
        return self._compiler.compilations

    def place(self, placement: Placement) -> None:
        """Variables cannot move, so the model goes on acting where it was made."""
        towers = devices.for_towers(placement)
        if isinstance(self._optimizer, UsersOptimizer) and towers[0] != self._devices[0]:
            raise ConfigError("A Keras optimizer cannot move. Set 'num_gpus' in the config.")
        self._devices = towers
        self._buffers.clear()
        self._adopt_weights()

    def _adopt_weights(self) -> None:
        self._weights = FlatWeights(self._model)
        self._optimizer = self._optimizer.over(self._weights, self._devices[0])
        self._build_parts()

    def _build_parts(self) -> None:
        self.parts = Parts(
            self._weights,
            self._optimizer,
            self._objective,
            self._hyper,
            Groups(self._weights.layout, *self._grouping),
            self._devices,
        )
        # Within a loop, XLA's convolutions are many times slower on a CPU.
        self._has_convolutions = any(len(w.shape) > 2 for w in self._weights.trained.values())
        self._going = devices.upload(False, self._devices[0])
        self._compiler.start_over(self.parts)

    def load(self, names: frozenset[str], read: Callable[[str], Nest], buffer_index: int) -> None:
        if buffer_index not in self._buffers:
            self._buffers[buffer_index] = DeviceBuffer(self._devices)
        self._buffers[buffer_index].load(names, read)

    def add_columns(self, names: Sequence[str], buffer_index: int) -> None:
        self._buffers[buffer_index].add(names)

    def loaded(self, name: str, buffer_index: int) -> Nest:
        return self._buffers[buffer_index].column(name, 0)

    def train(self, minibatches: Sequence[np.ndarray], buffer_index: int) -> Updates:
        buffer, full_size = self._buffers[buffer_index], len(minibatches[0])

        def kind(rows: np.ndarray) -> tuple[int, bool]:
            return len(rows), self._schedule.is_due(len(rows), len(rows) < full_size)

        done: list[_Steps] = []
        with self._training() as state:
            for (_, compiled), alike in itertools.groupby(minibatches, kind):
                state = self._run(state, buffer, np.stack(list(alike)), compiled, done)
            updates = _on_host(done, self.parts.groups)
            self._commit(state, updates)
        return updates

    def _run(
        self,
        state: State,
        buffer: DeviceBuffer,
        rows: np.ndarray,
        compiled: bool,
        done: list[_Steps],
    ) -> State:
        """One step for each line of `rows`."""
        works, sizes = self._works(buffer, rows)
        fuses = len(self._devices) == 1 and not self._has_convolutions
        kind = compiler.fused_loop if fuses else compiler.one_step
        program = self._program(kind, state, buffer, works) if compiled else None
        if program is not None and fuses:
            state, norms, report = program.call(state, works, tf.constant(len(rows), tf.int64))
            done.append(_Steps(len(rows), sizes, program.layouts, norms, [report]))
            return state
        for step in range(len(rows)):
            state = self._step(program, self.parts.apply, state, buffer, works, step, done)
        return state

    def _step(
        self,
        program: compiler.Program | None,
        apply: Callable[..., Any] | None,
        state: State,
        buffer: DeviceBuffer,
        works: list[Work],
        step: int,
        done: list[_Steps],
    ) -> Any:
        given = state, works, tf.constant(step, tf.int64)
        if program is not None:
            (result, norm, reports), layouts = program.call(*given), program.layouts
        else:
            towers = [
                functools.partial(
                    self.parts.gradients,
                    tower,
                    buffer.names,
                    column=functools.partial(buffer.column, tower=tower),
                )
                for tower in range(len(works))
            ]
            result, norm, reports = self.parts.step(towers, apply, *given)
            layouts = [self.parts.layouts[tower] for tower in range(len(works))]
        done.append(_Steps(1, [work.rows.shape[1] for work in works], layouts, norm, reports))
        return result

    def _works(self, buffer: DeviceBuffer, rows: np.ndarray) -> tuple[list[Work], list[int]]:
        """Each tower's share of each minibatch. It crosses to the device in one copy."""
        sizes = shard_sizes(rows.shape[1], len(self._devices))
        room = 1 if len(rows) == 1 else max(capacity_for(len(rows)), _FEWEST_STEPS_PER_PROGRAM)
        padded = np.zeros((room, rows.shape[1]), np.int64)
        padded[: len(rows)] = rows
        shares = np.split(padded, np.cumsum(sizes)[:-1], axis=1)
        shared = np.array([*self._hyper.numbers().values()], np.float32), randomness.new_seed()
        works = [
            Work(columns, *(devices.upload(array, device) for array in (share, *shared)))
            for share, device, columns in zip(shares, self._devices, buffer.columns, strict=False)
        ]
        return works, sizes

    def _program(
        self, kind: Callable[..., Any], state: State, buffer: DeviceBuffer, works: list[Work]
    ) -> compiler.Program | None:
        def key() -> Any:
            shapes = tuple(tuple(work.rows.shape) for work in works)
            return kind, shapes, buffer.signature(), tuple(self._hyper)

        if (found := self._compiler.find(key())) is not None or not self._compiler.may_compile():
            return found
        # It also loads the columns that the loss reads.
        if not self._compiler.watch(lambda: self._step(None, None, state, buffer, works, 0, [])):
            return None
        found = self._compiler.find(key())
        return found or self._compiler.compile(key(), kind, buffer.names, state, works)

    def host_gradients(self, rows: np.ndarray, buffer_index: int) -> tuple[Arrays, Updates]:
        buffer, done = self._buffers[buffer_index], list[_Steps]()
        with self._training() as state:
            works, _ = self._works(buffer, rows[None])
            program = None
            if self._schedule.is_due(len(rows), False):
                program = self._program(compiler.gradient_alone, state, buffer, works)
            gradient, untrained = self._step(program, None, state, buffer, works, 0, done)
            if untrained:
                self._weights.write(state.flat, untrained)
        return self._weights.layout.split(gradient.numpy()), _on_host(done, self.parts.groups)

    def apply_host_gradients(self, gradients: Mapping[str, np.ndarray]) -> None:
        with self._training() as state:
            given = (
                self._weights.layout.join(gradients, "gradients"),
                [*self._hyper.numbers().values()],
            )
            gradient, scalars = (
                devices.upload(np.asarray(x, np.float32), self._devices[0]) for x in given
            )
            apply = self._compiler.apply if self._compiles else self.parts.apply
            self._commit(apply(state, gradient, scalars)[0], Updates())

    @contextlib.contextmanager
    def _training(self) -> Iterator[State]:
        if not self._weights.are_current():
            self._adopt_weights()
        self._compiler.follow_model()
        with tf.device(self._devices[0]), self._optimizer.updating():
            yield State(*self._weights.read(), self._optimizer.tensors, self._going)

    def _commit(self, state: State, updates: Updates) -> None:
        if state.halted:
            raise NonFiniteGradient(updates.non_finite())
        self._weights.write(state.flat, state.untrained)
        self._optimizer.tensors = state.moments

    def get_state(self) -> dict[str, Any]:
        return {
            "optimizer": {"kind": self._optimizer.kind, **self._optimizer.get_state()},
            "compile": self._schedule.get_state(),
            "seeds": [np.array(variable) for variable in self._weights.seeds],
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        restore_optimizer(self._optimizer, state["optimizer"])
        self._schedule.set_state(state["compile"])
        for variable, saved in zip(self._weights.seeds, state.get("seeds", ()), strict=False):
            variable.assign(saved)


def _on_host(done: Sequence[_Steps], groups: Groups) -> Updates:
    updates = Updates(groups.norm_names)
    for steps, rows, layouts, norms, reports in done:
        towers = []
        for layout, report in zip(layouts, reports, strict=True):
            values, errors = (np.atleast_2d(tensor.numpy())[:steps] for tensor in report)
            towers.append(Packed(layout, values, errors if errors.size else None))
        updates.add(towers, rows, np.atleast_2d(norms.numpy())[:steps])
    return updates
