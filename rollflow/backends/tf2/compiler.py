"""A learner's XLA programs: one for each kind of call and shape, made when first asked for."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from rollflow.backends.tf2.models import PolicyModel
from rollflow.backends.tf2.running import watch_values
from rollflow.backends.tf2.steps import Parts, State, Work
from rollflow.core.notices import logger
from rollflow.learning.compile_schedule import (
    MOST_COMPILATIONS,
    say_it_runs_eagerly,
    why_compiling_failed,
)
from rollflow.learning.statistics import Layout


class Program(NamedTuple):
    call: Callable[..., Any]
    layouts: list[Layout]


def _xla(function: Callable[..., Any]) -> Any:
    return tf.function(lambda *arguments: function(*arguments), jit_compile=True, autograph=False)


def fused_loop(parts: Parts, names: frozenset[str], towers: int) -> Any:
    return _xla(lambda state, works, steps: parts.loop(names, state, works[0], steps))


def one_step(parts: Parts, names: frozenset[str], towers: int, applies: bool = True) -> Any:
    """XLA keeps to one device, so each part is a program of its own, within one graph."""
    each = [_xla(functools.partial(parts.gradients, tower, names)) for tower in range(towers)]
    apply = _xla(parts.apply) if applies else None
    return tf.function(lambda *given: parts.step(each, apply, *given), autograph=False)


def gradient_alone(parts: Parts, names: frozenset[str], towers: int) -> Any:
    return one_step(parts, names, towers, applies=False)


class Compiler:
    def __init__(self, model: PolicyModel, untraceable: str | None) -> None:
        self._model = model
        self._untraceable = untraceable
        self._programs: dict[Hashable, Program] = {}
        self.compilations = 0

    def start_over(self, parts: Parts) -> None:
        self._parts = parts
        self._programs.clear()
        self.apply = _xla(parts.apply)

    def follow_model(self) -> None:
        """Users change a model between updates, and a compiled step would not notice."""
        if self._programs:
            self._check_values()

    def watch(self, run_loss: Callable[[], Any]) -> bool:
        """Finds the Python values that a trace freezes. False if the loss itself changes one."""
        self._traced_values = watch_values(self._model, run_loss)
        self._check_values()
        return self.may_compile()

    def _check_values(self) -> None:
        if changed := self._traced_values.changed():
            self._untraceable = f"the model's {changed} changes; keep it in a variable"
            self._programs.clear()

    def find(self, key: Hashable) -> Program | None:
        return self._programs.get(key)

    def may_compile(self) -> bool:
        if self._untraceable is None and self.compilations >= MOST_COMPILATIONS:
            self._untraceable = "its weights or the shapes of its batches keep changing"
        if self._untraceable is not None:
            say_it_runs_eagerly(self._untraceable)
        return self._untraceable is None

    def compile(
        self,
        key: Hashable,
        kind: Callable[..., Any],
        names: frozenset[str],
        state: State,
        works: Sequence[Work],
    ) -> Program | None:
        """None if it has to run eagerly."""
        rows = sum(work.rows.shape[1] for work in works)
        logger.info("Compiling the learner for minibatches of %d rows.", rows)
        examples = state, list(works), tf.zeros((), tf.int64)
        try:
            with tf.device(self._parts.devices[0]):
                call = kind(self._parts, names, len(works)).get_concrete_function(*examples)
                layouts = [self._parts.layouts[tower] for tower in range(len(works))]
                # XLA compiles on the first call, and only then refuses an operation that it lacks.
                with self._parts.optimizer.updating(keep=False):
                    call(*examples)
        except Exception as error:
            self._untraceable = why_compiling_failed(error)
            say_it_runs_eagerly(self._untraceable)
            return None
        self.compilations += 1
        self._programs[key] = Program(call, layouts)
        return self._programs[key]
