"""Stages with at most one input."""

import itertools
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from rollflow.core.errors import check_count, describe
from rollflow.dataflow.metrics import MetricsContext, current_metrics, metrics_context
from rollflow.dataflow.operator_state import OperatorState
from rollflow.dataflow.stage import Stage, name_of
from rollflow.dataflow.waiting import END, NotReady, Signal

_WANTS_INPUT = Signal()
# A generator may yield for ever from one item, and must not starve the other branches.
_LONGEST_ROUND = 1000


class Source(Stage):
    """Gives the items of an iterable.

    A sequence's position is saved. Any other source starts afresh, with a notice unless it has
    `resumable = True`.
    """

    def __init__(self, source: Iterable[Any] | Callable[[Any], Iterable[Any]], name: str) -> None:
        if not isinstance(source, Iterable) and not callable(source):
            raise TypeError(
                f"A source is an iterable or a function that returns one, not {describe(source)}."
            )
        super().__init__(name)
        self._source = source
        self._iterator: Iterator[Any] | None = None
        self._position = 0
        self.has_state = isinstance(source, Sequence)

    def produce(self) -> Any:
        if self._iterator is None:
            source = self._source
            items = source if isinstance(source, Iterable) else source(None)
            self._iterator = (
                itertools.islice(items, self._position, None) if self.has_state else iter(items)
            )
        self._position += 1
        return next(self._iterator, END)

    def get_state(self) -> int:
        return self._position

    def set_state(self, state: int) -> None:
        self._position, self._iterator = state, None

    def unsaved(self) -> list[str]:
        if self.has_state or getattr(self._source, "resumable", False):
            return []
        return [f"{self} reads a generator or a queue, which cannot be saved. It starts fresh."]

    def close(self) -> None:
        getattr(self._iterator, "close", lambda: None)()
        self._iterator = iter(())


class _Calling(Stage):
    """A stage that passes its input's items to an operator."""

    method: str

    def __init__(self, source: Stage, operator: Callable[[Any], Any]) -> None:
        check_operator(self.method, operator)
        super().__init__(f"{self.method}({name_of(operator)})", [source], operator)
        self._on_fetch_start = getattr(operator, "_on_fetch_start", None)
        self._fetching = False
        self._state = OperatorState(operator)
        self.has_state = self._state.saves
        self.state_is_optional = not self._state.has_methods

    @property
    def state_key(self) -> str:
        return getattr(self._state.owner, "state_key", self.name)

    def get_state(self) -> dict[str, Any]:
        return self._state.get()

    def set_state(self, state: Any) -> list[str] | None:
        return self._state.set(state, self.state_key)

    def unsaved(self) -> list[str]:
        return self._state.unsaved(str(self))

    def _fetch(self) -> Any:
        if self._on_fetch_start is None:
            return self.inputs[0].pull(self)
        if not self._fetching:
            self._on_fetch_start()
        item = self.inputs[0].pull(self)
        self._fetching = isinstance(item, NotReady)
        return item


def check_operator(method: str, operator: Any) -> None:
    """Raises `TypeError` for what is not callable, or is an operator's class and no instance."""
    if not callable(operator):
        raise TypeError(f"{method} wants a function or an operator, not {describe(operator)}.")
    if isinstance(operator, type) and any("__call__" in vars(cls) for cls in operator.__mro__):
        name = operator.__name__
        raise TypeError(f"{method} was given the class {name}. Give it an instance: {name}(...).")


class ForEach(_Calling):
    """Maps items. It keeps one for which the operator returned `NotReady`, and tries again."""

    method = "for_each"
    _refused: tuple[Any, Any] | None = None

    def produce(self) -> Any:
        if self._refused is None:
            item = self._fetch()
            if isinstance(item, Signal):
                return item
        else:
            (item, current_metrics().current_actor), self._refused = self._refused, None
        result = self.operator(item)
        if isinstance(result, NotReady):
            self._refused = item, current_metrics().current_actor
        return result

    def unsaved(self) -> list[str]:
        waiting = [f"{self} holds an item that is waiting for room. It is not saved."]
        return super().unsaved() + (waiting if self._refused else [])


class Filter(_Calling):
    """Passes on the items for which the operator is true."""

    method = "filter"

    def produce(self) -> Any:
        while True:
            item = self._fetch()
            if isinstance(item, Signal) or self.operator(item):
                return item


class Combine(_Calling):
    """Replaces each item with those in the list that the operator returns."""

    method = "combine"

    def __init__(self, source: Stage, operator: Callable[[Any], Any]) -> None:
        super().__init__(source, operator)
        self._pending: deque[Any] = deque()
        self._actor: Any = None
        self.has_state, self.state_is_optional = True, False

    def get_state(self) -> dict[str, Any]:
        return {**super().get_state(), "pending": list(self._pending), "actor": self._actor}

    def set_state(self, state: Any) -> list[str] | None:
        self._pending, self._actor = deque(state["pending"]), state["actor"]
        return super().set_state(state)

    def produce(self) -> Any:
        if self._pending:
            current_metrics().current_actor = self._actor
        while not self._pending:
            item = self._fetch()
            if isinstance(item, Signal):
                return item
            parts = self.operator(item)
            if type(parts) is not list and (
                isinstance(parts, Mapping) or not isinstance(parts, Iterable)
            ):
                raise TypeError(f"{self.name} wants a list of items, but got {describe(parts)}.")
            self._pending.extend(parts)
            self._actor = current_metrics().current_actor
        return self._pending.popleft()

    def is_in_mid_round(self) -> bool:
        return bool(self._pending) or super().is_in_mid_round()


class Flatten(Combine):
    """Replaces each list with its items."""

    def __init__(self, source: Stage) -> None:
        super().__init__(source, lambda items: items)
        self.name = "flatten"


class Batch(Stage):
    """Groups items into lists of `n`."""

    has_state = True

    def __init__(self, source: Stage, n: int) -> None:
        self._size = check_count("The size of a batch", n)
        super().__init__(f"batch({n})", [source])
        self._held: list[Any] = []

    def produce(self) -> Any:
        while len(self._held) < self._size:
            item = self.inputs[0].pull(self)
            if item is END and self._held:
                break
            if isinstance(item, Signal):
                return item
            self._held.append(item)
        full, self._held = self._held, []
        return full

    def get_state(self) -> list[Any]:
        return list(self._held)

    def set_state(self, state: list[Any]) -> None:
        self._held = list(state)


class Shuffle(Stage):
    """Draws each item at random from a buffer of `size`."""

    has_state = True

    def __init__(self, source: Stage, size: int, seed: int | None) -> None:
        self._size = check_count("The size of a shuffle", size)
        super().__init__(f"shuffle({size})", [source])
        # Unseeded, it draws its seed from the global generator, which a trainer's `seed` sets.
        self._random = random.Random(random.getrandbits(64) if seed is None else seed)
        self._held: list[tuple[Any, Any]] = []

    def produce(self) -> Any:
        held, metrics = self._held, current_metrics()
        while len(held) < self._size:
            item = self.inputs[0].pull(self)
            if item is END and held:
                break
            if isinstance(item, Signal):
                return item
            held.append((item, metrics.current_actor))
        chosen = self._random.randrange(len(held))
        held[chosen], held[-1] = held[-1], held[chosen]
        item, metrics.current_actor = held.pop()
        return item

    def get_state(self) -> dict[str, Any]:
        return {"held": list(self._held), "random": self._random.getstate()}

    def set_state(self, state: Any) -> None:
        self._held = list(state["held"])
        self._random.setstate(state["random"])


class Transform(_Calling):
    """Runs a function over the whole stream.

    The function gets a greenlet, so that it can be suspended inside `next()` while its input is
    not ready. Otherwise it would have to see the marker, or block the other branches.
    """

    method = "transform"

    def __init__(self, source: Stage, operator: Callable[[Iterator[Any]], Iterable[Any]]) -> None:
        super().__init__(source, operator)
        self.state_is_optional = True
        self._runner: Any = None
        self._wants_input = False
        self._left_in_round = 0
        self._own_rounds = 0

    def rounds(self) -> int:
        """Counts its input's rounds, and each item that it makes without reading input."""
        return super().rounds() + self._own_rounds

    def produce(self) -> Any:
        import greenlet  # Here, so that plans without a transform run where it is not installed.

        if self._runner is None:
            self._runner = greenlet.greenlet(self._run)
        while not self._runner.dead:
            item = None
            if self._wants_input:
                item = self.inputs[0].pull(self)
                if isinstance(item, NotReady):
                    return item
                self._left_in_round = 0 if item is END else _LONGEST_ROUND
            self._runner.parent = caller = greenlet.getcurrent()
            self._runner.gr_context = caller.gr_context
            [result] = self._runner.switch([item])
            self._wants_input = result is _WANTS_INPUT
            if not self._wants_input:
                self._own_rounds += not self._left_in_round
                self._left_in_round = max(self._left_in_round - 1, 0)
                return result
        return END

    def _run(self, _: Any) -> list[Any]:
        for item in self.operator(self._input()):
            self._hand_back(item)
        return [END]

    def _input(self) -> Iterator[Any]:
        while (item := self._hand_back(_WANTS_INPUT)) is not END:
            yield item

    def _hand_back(self, value: Any) -> Any:
        return self._runner.parent.switch([value])[0]

    def unsaved(self) -> list[str]:
        restarts = f"{self} is a generator, which cannot be saved. It starts fresh."
        return [restarts, *super().unsaved()]

    def close(self) -> None:
        if self._runner:
            import greenlet

            self._runner.parent = greenlet.getcurrent()
            self._runner.throw()
        super().close()


class Scope(Stage):
    """Makes the stages upstream record into metrics of their own."""

    def __init__(self, source: Stage, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"A scope's name is a non-empty string, not {describe(name)}.")
        super().__init__(f"scope({name})", [source])
        self.scope_name = name
        self.key_prefix = f"{name}/"
        self._metrics: MetricsContext | None = None

    def bind(self, metrics: MetricsContext, consumer: Stage | None) -> None:
        self._metrics = metrics.scope(self.scope_name)
        super().bind(self._metrics, consumer)

    def produce(self) -> Any:
        with metrics_context(self._metrics):
            return self.inputs[0].pull(self)
