"""An iterator whose stages run on actors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from rollflow.core.errors import ConfigError, check_count, describe
from rollflow.core.ray_runtime import import_ray, start_ray
from rollflow.dataflow.gathering import GatherAsync, GatherRounds, GatherSync
from rollflow.dataflow.linear_stages import check_operator
from rollflow.dataflow.local import LocalIterator
from rollflow.dataflow.messages import MessageReceiver
from rollflow.dataflow.shards import RemoteStage, Shard, Step
from rollflow.dataflow.stage import name_of

T = TypeVar("T")
U = TypeVar("U")


class ParallelIterator(Generic[T]):
    """A lazy stream in shards, one per actor. Each actor runs its own copy of an operator."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards = list(shards)

    def __iter__(self) -> Iterator[T]:
        raise TypeError(
            "A ParallelIterator's items are on its actors. "
            "Call gather_sync(), gather_async() or batch_across_shards() first."
        )

    def __repr__(self) -> str:
        return f"ParallelIterator({self._shards[0].stages[-1].name}, {self.num_shards()} shards)"

    def num_shards(self) -> int:
        """Returns the number of shards."""
        return len(self._shards)

    def for_each(self, fn: Callable[[T], U]) -> ParallelIterator[U]:
        """Replaces each item with `fn(item)`, on its actor."""
        return self._calling("for_each", fn)

    def filter(self, fn: Callable[[T], Any]) -> ParallelIterator[T]:
        """Keeps the items for which `fn` is true, on their actors."""
        return self._calling("filter", fn)

    def combine(self, fn: Callable[[T], Iterable[U]]) -> ParallelIterator[U]:
        """Replaces each item with those in the list that `fn` returns, on its actor."""
        return self._calling("combine", fn)

    def batch(self, n: int) -> ParallelIterator[list[T]]:
        """Groups each shard's items into lists of `n`."""
        return self._then(f"batch({n})", Step("batch", (check_count("The size of a batch", n),)))

    def flatten(self) -> ParallelIterator[Any]:
        """Replaces each item, which is a list, with its items, on its actor."""
        return self._then("flatten", Step("flatten", ()))

    def union(self, *others: ParallelIterator[Any]) -> ParallelIterator[Any]:
        """Returns one iterator with the shards of this one and the others."""
        for other in others:
            if not isinstance(other, ParallelIterator):
                raise TypeError(f"union joins ParallelIterators, not {describe(other)}.")
        return ParallelIterator([shard for it in (self, *others) for shard in it._shards])

    def batch_across_shards(self) -> LocalIterator[list[T]]:
        """Returns an iterator over lists of one item from each shard. It never asks ahead."""
        return LocalIterator(GatherRounds(self._shards))

    def gather_sync(self) -> LocalIterator[T]:
        """Returns an iterator over the items of `batch_across_shards`, one at a time."""
        return LocalIterator(GatherSync(self._shards))

    def gather_async(self, num_async: int = 1) -> LocalIterator[T]:
        """Returns the items as they arrive, with up to `num_async` requests out per shard."""
        return LocalIterator(GatherAsync(self._shards, num_async))

    def _calling(self, method: str, fn: Callable[..., Any]) -> ParallelIterator[Any]:
        check_operator(method, fn)
        return self._then(f"{method}({name_of(fn)})", Step(method, (fn,)))

    def _then(self, name: str, step: Step) -> ParallelIterator[Any]:
        inputs = list(dict.fromkeys(shard.stages[-1] for shard in self._shards))
        stage = RemoteStage(name, inputs, [shard.actor for shard in self._shards])
        return ParallelIterator(
            [s._replace(steps=(*s.steps, step), stages=(*s.stages, stage)) for s in self._shards]
        )


def from_actors(
    actors: Sequence[Any], *, method: str = "sample", name: str | None = None
) -> ParallelIterator[Any]:
    """Streams what each actor's `method` returns, call after call.

    An object that is not a Ray actor handle is called in this process.
    """
    actors = list(actors)
    if not actors:
        raise ConfigError("from_actors needs at least one actor, but the list is empty.")
    for actor in actors:
        if not hasattr(actor, method):
            raise TypeError(f"from_actors calls {method}(), which {describe(actor)} lacks.")
    stage = RemoteStage(name or f"from_actors({method})", [], actors)
    source = functools.partial(_Calls, method=method)
    return ParallelIterator([Shard(actor, source, (), (stage,), False) for actor in actors])


def from_iterators(
    sources: Sequence[Iterable[T] | Callable[[], Iterable[T]]], repeat: bool = False
) -> ParallelIterator[T]:
    """Streams each iterable, or function that returns one, from a new actor.

    With `repeat`, a shard starts again when it ends. Starts Ray if need be.
    """
    return _on_new_actors("from_iterators", list(sources), repeat)


def from_items(
    items: Iterable[T], num_shards: int = 2, repeat: bool = False
) -> ParallelIterator[T]:
    """Streams `items` from `num_shards` new actors, which take them in turn."""
    items, n = list(items), check_count("num_shards", num_shards)
    return _on_new_actors("from_items", [items[index::n] for index in range(n)], repeat)


def from_range(n: int, num_shards: int = 2, repeat: bool = False) -> ParallelIterator[int]:
    """Splits `range(n)` into consecutive runs, one for each new actor."""
    shards = check_count("num_shards", num_shards)
    runs = [range(n * index // shards, n * (index + 1) // shards) for index in range(shards)]
    return _on_new_actors("from_range", runs, repeat)


class _Calls:
    """Iterates over a method's results. Unlike a generator, it goes on after an exception."""

    resumable = True

    def __init__(self, actor: Any, method: str) -> None:
        self._call = getattr(actor, method)

    def __iter__(self) -> _Calls:
        return self

    def __next__(self) -> Any:
        return self._call()


class ShardActor(MessageReceiver):
    """An actor that does nothing but run a shard."""

    def apply(self, fn: Callable[..., T], *args: Any) -> T:
        return fn(self, *args)


def _on_new_actors(name: str, sources: Sequence[Any], repeat: bool) -> ParallelIterator[Any]:
    if not sources:
        raise ConfigError(f"{name} needs at least one source, but the list is empty.")
    ray = import_ray(name)
    start_ray()
    actor_class = ray.remote(num_cpus=0)(ShardActor)
    actors = [actor_class.remote() for _ in sources]
    stage = RemoteStage(name, [], actors)
    return ParallelIterator(
        [
            Shard(actor, functools.partial(_items_of, source, repeat), (), (stage,), True)
            for actor, source in zip(actors, sources, strict=True)
        ]
    )


def _items_of(source: Any, repeat: bool, actor: Any) -> Iterable[Any]:
    return source if isinstance(source, Iterable) and not repeat else _generate(source, repeat)


def _generate(source: Any, repeat: bool) -> Iterator[Any]:
    while True:
        empty = True
        for item in source if isinstance(source, Iterable) else source():
            empty = False
            yield item
        if empty or not repeat:
            return
