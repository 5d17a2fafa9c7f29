"""Keeps traced functions for as long as they compute what the model does."""

import math
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from rollflow.core.notices import warn_once
from rollflow.models.python_values import PythonValues

Trace = TypeVar("Trace")


class TraceCache(Generic[Trace]):
    """Traced functions by key. Once tracing has proved unsafe, it makes no more and warns once.

    `activity` starts the warning, as in "The learner runs". `untraceable` is the reason why
    tracing is unsafe, if one is known.
    """

    def __init__(self, activity: str, untraceable: str | None = None) -> None:
        self.traces: dict[Hashable, Trace] = {}
        self.untraceable = untraceable
        self.compilations = 0
        self._activity = activity

    def drop_if_stale(self) -> None:
        """Gives up tracing if a Python value that the traces froze has changed."""
        if self.traces:
            self._check_values()

    def add(
        self,
        key: Callable[[], Hashable],
        watch: Callable[[], PythonValues],
        build: Callable[[], Trace],
        limit: float = math.inf,
    ) -> Trace | None:
        """Builds, stores and returns a trace. Returns None if the caller has to run eagerly.

        `watch` runs the function eagerly and returns the values that it reads. That may load
        more columns, so `key` is only called afterwards. `limit` bounds `compilations`.
        """
        if self.untraceable is None:
            self._values = watch()
            self._check_values()
        if self.untraceable is not None:
            self._give_up(self.untraceable)
        elif key() not in self.traces:
            self._build(key(), build, limit)
        return self.traces.get(key())

    def _build(self, key: Hashable, build: Callable[[], Trace], limit: float) -> None:
        if self.compilations >= limit:
            self._give_up("its weights or the shapes of its batches keep changing")
            return
        try:
            self.traces[key] = build()
            self.compilations += 1
        except Exception as error:
            reason = str(error).strip().partition("\n")[0][:300]
            self._give_up(f"compiling failed ({type(error).__name__}: {reason})")

    def _check_values(self) -> None:
        if changed := self._values.changed():
            self.traces.clear()
            self._give_up(f"the model's {changed} changes; keep it in a buffer or a Keras variable")

    def _give_up(self, reason: str) -> None:
        self.untraceable = reason
        warn_once(f"{self._activity} eagerly, which is slower: {reason}.")
