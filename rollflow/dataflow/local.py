"""The iterator that plans are written with."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

from rollflow.core.errors import check_count, describe
from rollflow.core.paged_state import with_pages_read
from rollflow.dataflow import linear_stages
from rollflow.dataflow.branching_stages import Fork, Union
from rollflow.dataflow.explaining import explain
from rollflow.dataflow.metrics import RUNNING, MetricsContext, SharedMetrics, current_metrics
from rollflow.dataflow.profiling import Profile
from rollflow.dataflow.stage import Stage, name_of
from rollflow.dataflow.state import get_plan_state, set_plan_state
from rollflow.dataflow.waiting import END, NotReady, Sleeper

T = TypeVar("T")
U = TypeVar("U")


class LocalIterator(Generic[T]):
    """A lazy stream of items in this process. It is consumed once.

    `source` is an iterable, or a function of one argument (a timeout, which it may ignore) that
    returns one. It may yield `NotReady()` while it has nothing, which lets other branches run.
    """

    is_saved = True
    """It is part of a plan, so an operator that holds it need not save it."""

    def __init__(
        self,
        source: Iterable[T] | Callable[[Any], Iterable[T]] | Stage,
        shared_metrics: SharedMetrics | None = None,
        *,
        name: str | None = None,
    ) -> None:
        if isinstance(source, LocalIterator):
            shared_metrics = shared_metrics or source.shared_metrics
            shared_metrics.join(source.shared_metrics)
            source = source.stage
        if not isinstance(source, Stage):
            source = linear_stages.Source(source, name or f"source({name_of(source)})")
        self.stage: Stage = source
        self.shared_metrics: SharedMetrics = shared_metrics or SharedMetrics()
        self._bound_to: MetricsContext | None = None
        self._closed = False

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        if self._closed:
            raise StopIteration
        metrics = self.shared_metrics.get()
        if metrics is not self._bound_to:
            self.stage.bind(metrics, None)
            self._bound_to = metrics
        token = RUNNING.set(metrics)
        try:
            sleeper = None
            while isinstance(item := self.stage.pull(None), NotReady):
                sleeper = sleeper or Sleeper()
                sleeper.sleep(item.waits)
        finally:
            RUNNING.reset(token)
        if item is END:
            raise StopIteration
        return item

    def __repr__(self) -> str:
        return f"LocalIterator({self.stage.name})"

    def for_each(self, fn: Callable[[T], U]) -> LocalIterator[U]:
        """Replaces each item with `fn(item)`. If that is `NotReady`, `fn` gets the item again."""
        return self._then(linear_stages.ForEach(self.stage, fn))

    def filter(self, fn: Callable[[T], Any]) -> LocalIterator[T]:
        """Keeps the items for which `fn` is true."""
        return self._then(linear_stages.Filter(self.stage, fn))

    def combine(self, fn: Callable[[T], Iterable[U]]) -> LocalIterator[U]:
        """Replaces each item with the zero or more items in the list that `fn` returns."""
        return self._then(linear_stages.Combine(self.stage, fn))

    def transform(self, fn: Callable[[Iterator[T]], Iterable[U]]) -> LocalIterator[U]:
        """Passes the whole stream through `fn`, usually a generator function."""
        return self._then(linear_stages.Transform(self.stage, fn))

    def batch(self, n: int) -> LocalIterator[list[T]]:
        """Groups the items into lists of `n`. The last list may be shorter."""
        return self._then(linear_stages.Batch(self.stage, n))

    def flatten(self) -> LocalIterator[Any]:
        """Replaces each item, which is a list, with its items."""
        return self._then(linear_stages.Flatten(self.stage))

    def shuffle(self, size: int, seed: int | None = None) -> LocalIterator[T]:
        """Draws each item at random from the next `size`."""
        return self._then(linear_stages.Shuffle(self.stage, size, seed))

    def zip_with_source_actor(self) -> LocalIterator[tuple[Any, T]]:
        """Pairs each item with the actor that made it."""
        return self.for_each(_with_source_actor).named("zip_with_source_actor")

    def scope(self, name: str) -> LocalIterator[T]:
        """Gives what lies upstream counters, timers and info of its own, under `name`."""
        return self._then(linear_stages.Scope(self.stage, name))

    def named(self, name: str) -> LocalIterator[T]:
        """Renames the last stage, and returns this iterator."""
        self.stage.name = name
        return self

    def duplicate(self, n: int, *, max_lag: int = 100) -> list[LocalIterator[T]]:
        """Returns `n` iterators over the same objects, at most `max_lag` items apart."""
        return [self._then(branch) for branch in Fork(self.stage, n, max_lag).branches]

    def union(
        self,
        *others: LocalIterator[Any],
        deterministic: bool = False,
        round_robin_weights: Sequence[int | str] | None = None,
        output_indexes: Collection[int] | None = None,
    ) -> LocalIterator[Any]:
        """Takes from this iterator and the others in turn. From here on they share metrics.

        A branch that is not ready loses its turn, but with `deterministic` a synchronous round
        of actor calls is waited for. A weight is the number of items in a branch's turn, where
        all that are made from one item of its source count as one. `"*"` drains it until it is
        not ready. Only the items of `output_indexes` are passed on.
        """
        for other in others:
            if not isinstance(other, LocalIterator):
                raise TypeError(f"union joins LocalIterators, not {describe(other)}.")
        stages = [self.stage, *(other.stage for other in others)]
        union = Union(stages, deterministic, round_robin_weights, output_indexes, "union")
        for other in others:
            self.shared_metrics.join(other.shared_metrics)
        return self._then(union)

    def take(self, n: int) -> list[T]:
        """Returns the next `n` items, or as many as are left."""
        return list(itertools.islice(self, check_count("The number to take", n, least=0)))

    def show(self, n: int = 20) -> None:
        """Prints the next `n` items."""
        for item in itertools.islice(self, n):
            print(item)

    def explain(self, format: str = "text", *, show: bool = True) -> str:
        """Prints the graph of stages as `text`, `mermaid` or `dot`, and returns what it printed."""
        explained = explain(self.stage, format)
        if show:
            print(explained)
        return explained

    def profile(self, *, reset: bool = False) -> Profile:
        """Returns each stage's time and items so far. With `reset`, counting starts again."""
        profile = Profile(self.stage)
        for stage in self.stage.upstream() if reset else ():
            stage.reset_profile()
        return profile

    def get_state(self) -> dict[str, Any]:
        """Returns the metrics and the state of each stage that has any, remote ones too."""
        return with_pages_read(get_plan_state(self.stage, self.shared_metrics.get()))

    def set_state(self, state: Mapping[str, Any]) -> list[str]:
        """Restores what `get_state` gave. Returns a notice for each part that does not match."""
        return set_plan_state(self.stage, self.shared_metrics.get(), state)

    def close(self) -> None:
        """Ends the stream, and frees the generators and actors that only it uses."""
        if not self._closed:
            self._closed = True
            self.stage.close()

    def _then(self, stage: Stage) -> LocalIterator[Any]:
        return LocalIterator(stage, self.shared_metrics)


def _with_source_actor(item: T) -> tuple[Any, T]:
    actor = current_metrics().current_actor
    if actor is None:
        raise ValueError(
            "This item came from no single actor. zip_with_source_actor follows gather_async, "
            "gather_sync or ParallelRollouts(mode='async')."
        )
    return actor, item
