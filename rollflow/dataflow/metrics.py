"""What a plan's operators record while it runs."""

from __future__ import annotations

import contextlib
import copy
import time
from collections import defaultdict, deque
from collections.abc import Iterator, MutableMapping, Sequence
from contextvars import ContextVar
from typing import Any

from rollflow.dataflow.scheduling import Scheduler

_TIMER_WINDOW = 10


class Timer:
    """Times a block of code. Its means cover the last ten uses."""

    def __init__(self) -> None:
        self._seconds: deque[float] = deque(maxlen=_TIMER_WINDOW)
        self._units: deque[float] = deque(maxlen=_TIMER_WINDOW)
        self._started: list[float] = []
        self.count = 0

    def __enter__(self) -> Timer:
        self._started.append(time.perf_counter())
        return self

    def __exit__(self, *exception: object) -> None:
        self.push(time.perf_counter() - self._started.pop())

    def push(self, seconds: float) -> None:
        """Records one use that took `seconds`."""
        self._seconds.append(seconds)
        self.count += 1

    def push_units_processed(self, n: float) -> None:
        """Records that a use processed `n` units, such as steps."""
        self._units.append(n)

    def has_units_processed(self) -> bool:
        """Whether any units have been recorded, so that there is a throughput."""
        return bool(self._units)

    @property
    def mean(self) -> float:
        """The mean seconds per use."""
        return sum(self._seconds) / len(self._seconds) if self._seconds else 0.0

    @property
    def mean_throughput(self) -> float:
        """The mean units per second."""
        return sum(self._units) / len(self._units) / self.mean if self._units and self.mean else 0.0


class Counters(MutableMapping[str, Any]):
    """A mapping whose missing keys read as 0. A change is also added to enclosing scopes."""

    def __init__(self, own: dict[str, Any], around: Sequence[dict[str, Any]] = ()) -> None:
        self.own = own
        self.around = list(around)

    def __getitem__(self, key: str) -> Any:
        return self.own.get(key, 0)

    def __setitem__(self, key: str, value: Any) -> None:
        for totals in self.around:
            totals[key] = totals.get(key, 0) + value - self[key]
        self.own[key] = value

    def __delitem__(self, key: str) -> None:
        if key in self.own:
            self[key] = 0  # Takes its share out of the scopes around.
        del self.own[key]

    def pop(self, key: str, *default: Any) -> Any:
        if key in self.own:
            return super().pop(key)
        return self.own.pop(key, *default)

    def setdefault(self, key: str, default: Any = 0) -> Any:
        if key not in self.own:
            self[key] = default
        return self[key]

    def __contains__(self, key: object) -> bool:
        return key in self.own

    def get(self, key: str, default: Any = None) -> Any:
        return self.own.get(key, default)

    def __iter__(self) -> Iterator[str]:
        return iter(self.own)

    def __len__(self) -> int:
        return len(self.own)

    def __repr__(self) -> str:
        return f"Counters({self.own})"


class MetricsContext:
    """The `counters`, `timers` and `info` of a plan, or of one scope within it."""

    def __init__(self, parent: MetricsContext | None = None) -> None:
        self.parent = parent
        self.root: MetricsContext = parent.root if parent else self
        around = [m.counters.own for m in parent.lineage()] if parent else []
        self.counters: Counters = Counters({}, around)
        self.timers: defaultdict[str, Timer] = defaultdict(Timer)
        self.info: dict[str, Any] = {}
        self.scopes: dict[str, MetricsContext] = {}
        self.scheduler: Scheduler = parent.scheduler if parent else Scheduler()

    @property
    def current_actor(self) -> Any:
        """The actor that made the item now passing through the plan, or None."""
        return self.scheduler.current_actor

    @current_actor.setter
    def current_actor(self, actor: Any) -> None:
        self.scheduler.current_actor = actor

    def hold(self, actor: Any) -> None:
        """Stops `gather_async` from giving `actor` new work. What it has begun still arrives."""
        self.scheduler.held.add(actor)

    def release(self, actor: Any) -> None:
        """Lets `gather_async` give a held `actor` work again."""
        self.scheduler.held.discard(actor)

    def scope(self, name: str) -> MetricsContext:
        """Returns the metrics of the scope `name` within this one, making them if need be."""
        if name not in self.scopes:
            self.scopes[name] = MetricsContext(self)
        return self.scopes[name]

    def lineage(self) -> list[MetricsContext]:
        """Returns this context and those around it, ending with the plan's."""
        return [self, *(self.parent.lineage() if self.parent else ())]

    def absorb(self, other: MetricsContext) -> None:
        """Takes over what `other` has recorded, and the actors that it holds."""
        for key, value in other.counters.items():
            self.counters[key] += value
        self.timers.update(other.timers)
        self.info.update(other.info)
        self.scheduler.held |= other.scheduler.held


def shared_by(readers: Sequence[MetricsContext]) -> MetricsContext:
    """Returns a context for stages upstream of several scopes, which counts once in each."""
    lineages = [reader.lineage() for reader in readers]
    common = next((m for m in lineages[0] if all(m in each for each in lineages)), readers[0])
    others = dict.fromkeys(m for each in lineages for m in each if m is not common)
    shared = copy.copy(common)
    shared.counters = Counters(common.counters.own, [m.counters.own for m in others])
    return shared


class SharedMetrics:
    """A handle on a plan's metrics that stays valid when plans are joined by `union`."""

    def __init__(self, metrics: MetricsContext | None = None) -> None:
        self._target: MetricsContext | SharedMetrics = metrics or MetricsContext()

    def get(self) -> MetricsContext:
        """Returns the metrics that this handle now stands for."""
        target = self._target
        return target.get() if isinstance(target, SharedMetrics) else target

    def join(self, other: SharedMetrics) -> None:
        """Makes `other` another handle on these metrics, keeping what it has recorded."""
        while isinstance(other._target, SharedMetrics):
            other = other._target
        if other.get() is not self.get():
            self.get().absorb(other.get())
            other._target = self


RUNNING: ContextVar[MetricsContext | None] = ContextVar("rollflow_metrics", default=None)


def current_metrics() -> MetricsContext:
    """Returns the running plan's metrics, or outside a plan new ones that nothing keeps."""
    return RUNNING.get() or MetricsContext()


@contextlib.contextmanager
def metrics_context(metrics: MetricsContext | None = None) -> Iterator[MetricsContext]:
    """Makes operators called within the block record into `metrics`, or new ones; yields them."""
    metrics = metrics or MetricsContext()
    token = RUNNING.set(metrics)
    try:
        yield metrics
    finally:
        RUNNING.reset(token)
