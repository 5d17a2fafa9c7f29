"""A stage: one named node of a plan's graph."""

from __future__ import annotations

import functools
import sys
from collections import deque
from collections.abc import Iterable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from rollflow.dataflow.metrics import MetricsContext
from rollflow.dataflow.waiting import NotReady, Signal

_NOTE_PREFIX = "In plan stage "


class Site(NamedTuple):
    """The line of source that built a stage."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def calling_site() -> Site:
    """Returns the nearest calling line that belongs to a user's plan or a stock algorithm's."""
    frame = sys._getframe(1)
    while frame.f_back is not None:
        module = frame.f_globals.get("__name__", "")
        if not module.startswith("rollflow.") or module.startswith("rollflow.algorithms."):
            break
        frame = frame.f_back
    return Site(frame.f_code.co_filename, frame.f_lineno)


def name_of(operator: Any) -> str:
    """Returns the name of a function, of a partial's function, or of an object's class."""
    while isinstance(operator, functools.partial):
        operator = operator.func
    return str(getattr(operator, "__name__", type(operator).__name__))


class Stage:
    """A node of a plan's graph, with its inputs, the line that built it, and its profile.

    Subclasses write `produce`, which never blocks: it returns an item, a `NotReady` or `END`.
    """

    place = "driver"
    copies = 1
    waits_on_stages = False
    has_state = False
    state_is_optional = False
    """Whether a checkpoint may lack its state without a notice."""
    key_prefix = ""
    """Goes before the state keys of the stages upstream."""

    def __init__(self, name: str, inputs: Sequence[Stage] = (), operator: Any = None) -> None:
        self.name = name
        self.inputs = list(inputs)
        self.operator = operator
        self.site = calling_site()
        self._given = 0
        self.reset_profile()

    def reset_profile(self) -> None:
        self.own_s = 0.0
        self.waiting_s = 0.0
        self.items = 0

    def __str__(self) -> str:
        return f"{self.name} ({self.site})"

    def pull(self, consumer: Stage | None) -> Any:
        """Calls `produce`, and charges the time to this stage instead of `consumer`."""
        started = perf_counter()
        try:
            item = self.produce()
        except StopIteration as error:
            # Let through, it would look to the caller like the end of the plan.
            raise self._annotate(RuntimeError("An operator raised StopIteration.")) from error
        except Exception as error:
            self._annotate(error)
            raise
        finally:
            elapsed = perf_counter() - started
            self.own_s += elapsed
            if consumer is not None:
                consumer.own_s -= elapsed
        if not isinstance(item, Signal):
            self.items += 1
            self._given += 1
        elif isinstance(item, NotReady):
            for wait in item.waits:
                wait.stage = wait.stage or self
        return item

    def produce(self) -> Any:
        raise NotImplementedError

    def rounds(self) -> int:
        """Returns a number that changes with each round: the items made from one source item."""
        return self.inputs[0].rounds() if self.inputs else self._given

    def is_in_mid_round(self) -> bool:
        """Whether more items of the last one's round are known to be waiting."""
        return bool(self.inputs) and self.inputs[0].is_in_mid_round()

    @property
    def state_key(self) -> str:
        return self.name

    def get_state(self) -> Any:
        raise NotImplementedError

    def set_state(self, state: Any) -> list[str] | None:
        """Restores what `get_state` gave. It may return notices for the user."""
        raise NotImplementedError

    def unsaved(self) -> list[str]:
        """Returns a notice for each part of this stage that `get_state` cannot capture."""
        return []

    def bind(self, metrics: MetricsContext, consumer: Stage | None) -> None:
        """Tells the stages upstream whose metrics they record into, before the first pull."""
        for stage in self.inputs:
            stage.bind(metrics, self)

    def close(self) -> None:
        for stage in self.inputs:
            stage.close()

    def upstream(self) -> list[Stage]:
        """Returns this stage and all that feed it, each once and after its inputs."""
        ordered: dict[Stage, None] = {}

        def visit(stage: Stage) -> None:
            if stage not in ordered:
                for source in stage.inputs:
                    visit(source)
                ordered[stage] = None

        visit(self)
        return list(ordered)

    def _annotate(self, error: Exception) -> Exception:
        """Adds a note that names this stage to the error, unless a stage upstream has."""
        notes = getattr(error, "__notes__", ())
        if not any(str(note).startswith(_NOTE_PREFIX) for note in notes):
            error.add_note(f"{_NOTE_PREFIX}{self.name}, built at {self.site}")
        return error


class RoundWatcher:
    """Tells a stage's reader which items begin a round."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._seen = stage.rounds()

    def began_round(self) -> bool:
        """Whether the item just pulled began a round. Call it once for each item."""
        before, self._seen = self._seen, self._stage.rounds()
        return self._seen != before

    def get_state(self) -> bool:
        """Whether a round has begun that has given no item yet."""
        return self._stage.rounds() != self._seen

    def set_state(self, state: bool) -> None:
        self._seen = self._stage.rounds() - state


BufferedItem = tuple[Any, Any, bool]
"""An item that waits in a stage, its actor, and whether it begins a round."""


def restored_items(saved: Iterable[Sequence[Any]]) -> deque[BufferedItem]:
    """Reads saved items. One that was saved without the third field begins a round."""
    return deque((item, actor, all(begins_round)) for item, actor, *begins_round in saved)
