"""Keeps traced functions for as long as they compute what the model does."""

import math
import traceback
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from rollflow.core.notices import warn_once
from rollflow.models.python_values import PythonValues
from rollflow.models.state import is_library_code

Trace = TypeVar("Trace")


class TraceCache(Generic[Trace]):
    """Traced functions by key. Once tracing has proved unsafe, it makes no more and warns once.

    `activity` starts the warning, as in "The learner runs". `untraceable` is the reason why
    tracing is unsafe, if one is known.
    """

    unsteady = "its weights or the shapes of its batches keep changing"
    """The reason to give when it has had to compile too often."""

    def __init__(self, activity: str, untraceable: str | None = None) -> None:
        self.traces: dict[Hashable, Trace] = {}
        self.untraceable = untraceable
        self.compilations = 0
        self._activity = activity
        self._has_traced = False

    def drop_if_stale(self) -> None:
        """Gives up tracing if a Python value that the traces froze has changed."""
        if self.traces:
            self._check_values()

    def clear_if_stale(self) -> None:
        """Like `drop_if_stale`, but it will trace again."""
        if self.traces and self._values.changed():
            self.traces.clear()

    def get_state(self) -> str | None:
        """Returns why it gave up after it had traced, since a resumed run must not trace again."""
        return self.untraceable if self._has_traced else None

    def set_state(self, reason: str | None) -> None:
        if reason is not None:
            self._has_traced = True
            self.give_up(reason)
        elif self._has_traced:
            self.untraceable = None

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
            self.give_up(self.untraceable)
        elif key() not in self.traces:
            self._build(key(), build, limit)
        return self.traces.get(key())

    def _build(self, key: Hashable, build: Callable[[], Trace], limit: float) -> None:
        if self.compilations >= limit:
            self.give_up(self.unsteady)
            return
        try:
            self.traces[key] = build()
            self.compilations += 1
            self._has_traced = True
        except Exception as error:
            reason = str(error).strip().partition("\n")[0][:300]
            self.give_up(f"compiling failed ({type(error).__name__}: {reason}){_place(error)}")

    def _check_values(self) -> None:
        if changed := self._values.changed():
            self.give_up(f"the model's {changed} changes; keep it in a buffer or a Keras variable")

    def give_up(self, reason: str) -> None:
        """Drops the traces, and makes no more."""
        self.traces.clear()
        self.untraceable = reason
        warn_once(f"{self._activity} eagerly, which is slower: {reason}.")


def _place(error: Exception) -> str:
    """Names the innermost line of the user's own code in the error's traceback, if any."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if not is_library_code(frame.f_globals.get("__name__")):
            return f" at {frame.f_code.co_filename}:{line}"
    return ""
