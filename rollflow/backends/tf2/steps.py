"""A gradient step as pure functions of tensors, and the XLA programs that are made of them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from rollflow.backends.tf2 import compat
from rollflow.backends.tf2.flat_weights import FlatWeights
from rollflow.backends.tf2.randomness import drawing_from
from rollflow.core.errors import ConfigError
from rollflow.core.nests import Nest
from rollflow.learning.hyper import Hyper
from rollflow.learning.minibatches import Minibatch
from rollflow.learning.statistics import Layout, pack
from rollflow.learning.updater import LossFunction
from rollflow.learning.weight_groups import Groups

_MOST_DRAWS_PER_STEP = 2**20


class State(NamedTuple):
    """All that an update changes. It lives on the first tower's device."""

    flat: tf.Tensor
    untrained: list[tf.Tensor]
    moments: list[tf.Tensor]
    halted: tf.Tensor


class Work(NamedTuple):
    """What a tower holds for a run of steps, on its own device."""

    columns: dict[str, Nest]
    rows: tf.Tensor
    """[steps, the tower's rows]."""
    scalars: tf.Tensor
    seed: tf.Tensor


class Report(NamedTuple):
    """A tower's statistics for one step. `td_error` is empty if the loss gives none."""

    values: tf.Tensor
    td_error: tf.Tensor


@dataclasses.dataclass
class Steps:
    """The parts of a step: `gradients` on each tower, then their weighted mean, then `apply`."""

    weights: FlatWeights
    optimizer: Any
    loss: LossFunction
    hyper: Hyper
    groups: Groups
    devices: Sequence[str]
    layouts: dict[int, Layout] = dataclasses.field(default_factory=dict)
    """The layout of each tower's statistics, when its loss last ran or was traced."""

    def gradients(
        self,
        tower: int,
        names: frozenset[str],
        flat: tf.Tensor,
        untrained: Sequence[tf.Tensor],
        work: Work,
        step: tf.Tensor,
        column: Callable[[str], Nest] | None = None,
    ) -> tuple[tf.Tensor, list[tf.Tensor], Report]:
        """Returns one tower's flat gradient, its new untrained variables and its statistics."""
        weights, untrained = self.weights.split(flat), list(untrained)
        minibatch = Minibatch(names, column or work.columns.__getitem__, tf.gather(work.rows, step))
        scalars = dict(zip(self.hyper, tf.unstack(work.scalars), strict=True))
        offset = tf.stack([tf.constant(tower * _MOST_DRAWS_PER_STEP, tf.int64), step])
        with (
            tf.GradientTape(watch_accessed_variables=False) as tape,
            self.hyper.reading(scalars, tracing=not tf.executing_eagerly()),
            drawing_from(work.seed + offset),
        ):
            tape.watch(weights)
            loss, statistics = self.weights.train_on(
                weights, untrained, tower, lambda: self.loss(minibatch)
            )
        parts = tape.gradient(loss, weights) if tf.is_tensor(loss) else []
        if all(part is None for part in parts):
            raise ConfigError("The loss does not depend on any of the weights that it trains.")
        filled = [tf.zeros_like(w) if g is None else g for w, g in zip(weights, parts, strict=True)]
        packed = pack(statistics, minibatch.count, len(self.devices) == 1, _stack_means)
        self.layouts[tower] = packed.layout
        errors = tf.zeros(0) if packed.td_error is None else tf.cast(packed.td_error, tf.float32)
        return self.weights.join(filled), untrained, Report(packed.values, errors)

    def apply(
        self, state: State, gradient: tf.Tensor, scalars: tf.Tensor
    ) -> tuple[State, tf.Tensor]:
        """Clips and steps, and gives the norms. After a non-finite one it changes nothing."""
        norm = self.groups.norms(gradient)
        go = tf.reduce_all(tf.math.is_finite(norm)) & ~state.halted
        gradient = tf.where(go, self.groups.clipped(state.flat, gradient, norm), 0.0)
        rates = self.groups.rates(dict(zip(self.hyper, tf.unstack(scalars), strict=True)))
        stepped = self.optimizer.step(state.flat, state.moments, gradient, rates)
        stepped[0] = self.weights.constrained(self.groups.bounded(stepped[0]))
        pairs = zip(stepped, (state.flat, *state.moments), strict=True)
        flat, *moments = (tf.where(go, new, old) for new, old in pairs)
        return State(flat, state.untrained, moments, ~go), norm

    def step(
        self,
        towers: Sequence[Callable[..., Any]],
        apply: Callable[..., Any] | None,
        state: State,
        works: Sequence[Work],
        step: tf.Tensor,
    ) -> tuple[Any, tf.Tensor, list[Report]]:
        """Takes one step. Returns the new state, the gradient's norms and each tower's report.

        Without `apply` it returns the gradient and the untrained variables in place of the state.
        `towers` holds `gradients` for each tower. They are independent, so a graph overlaps them.
        """
        results = []
        for gradients, device, work in zip(towers, self.devices, works, strict=False):
            with tf.device(device):
                replica = tf.nest.map_structure(tf.identity, (state.flat, state.untrained, step))
                results.append(gradients(*replica[:2], work, replica[2]))
        each, untrained, reports = zip(*results, strict=True)
        with tf.device(self.devices[0]):
            gradient = _weighted_mean(each, [work.rows.shape[1] for work in works])
            state = state._replace(untrained=untrained[0])
            if apply is None:
                return (gradient, state.untrained), self.groups.norms(gradient), list(reports)
            state, norm = apply(state, gradient, works[0].scalars)
            return state, norm, list(reports)

    def loop(
        self, names: frozenset[str], state: State, works: Sequence[Work], steps: tf.Tensor
    ) -> tuple[State, tf.Tensor, list[Report]]:
        """Takes many steps on one tower. Each result has a row per step, and spare rows."""
        towers = [functools.partial(self.gradients, 0, names)]

        def body(step: tf.Tensor, state: State, tables: list[tf.TensorArray]) -> Any:
            state, norm, [report] = self.step(towers, self.apply, state, works, step)
            at = tf.cast(step, tf.int32)
            written = zip(tables, (norm, *report), strict=True)
            return step + 1, state, [table.write(at, row) for table, row in written]

        empty = [tf.TensorArray(tf.float32, works[0].rows.shape[0]) for _ in range(3)]
        start = tf.zeros((), tf.int64), state, empty
        _, state, tables = tf.while_loop(lambda step, *_: step < steps, body, start)
        norms, values, errors = (table.stack() for table in tables)
        return state, norms, [Report(values, errors)]

    def program(
        self, kind: str, names: frozenset[str], state: State, works: list[Work], uses_xla: bool
    ) -> Any:
        """Traces a function of `(state, works, step)`: a "loop", "step" or "gradient".

        Without `uses_xla`, the gradients run on TensorFlow's own kernels.
        """
        examples = state, works, tf.zeros((), tf.int64)
        if kind == "loop":
            return compat.traced(functools.partial(self.loop, names), *examples, xla=True)
        # XLA keeps to one device, so each part is a program of its own, within one graph.
        each: list[Any] = [functools.partial(self.gradients, n, names) for n in range(len(works))]
        each = [*map(xla, each)] if uses_xla else each
        apply = xla(self.apply) if kind == "step" else None
        return compat.traced(functools.partial(self.step, each, apply), *examples)


def xla(function: Callable[..., Any]) -> Any:
    """Returns `function`, to be compiled by XLA when it is first called."""
    return tf.function(lambda *arguments: function(*arguments), jit_compile=True, autograph=False)


def _weighted_mean(gradients: Sequence[tf.Tensor], rows: Sequence[int]) -> tf.Tensor:
    parts = zip(map(tf.identity, gradients), rows, strict=True)
    return tf.add_n([g if n == sum(rows) else g * (n / sum(rows)) for g, n in parts])


def _stack_means(values: list[Any]) -> tf.Tensor:
    tensors = (tf.cast(v, tf.float32) if tf.is_tensor(v) else np.float32(v) for v in values)
    return tf.stack([tf.reduce_mean(t) if len(t.shape) else t for t in tensors])
