"""Stages that bring the items of a parallel iterator to the driver."""

from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

from rollflow.core.errors import check_count
from rollflow.dataflow.metrics import MetricsContext, current_metrics
from rollflow.dataflow.shards import Shard, ShardLine
from rollflow.dataflow.stage import Stage
from rollflow.dataflow.waiting import END, ActorCall, ActorWait, NotReady, Signal, Wait

_Request = tuple[ShardLine, ActorCall | None]


class _Gather(Stage):
    waits_on_stages = True
    has_state = True

    def __init__(self, name: str, shards: Sequence[Shard]) -> None:
        super().__init__(name, list(dict.fromkeys(shard.stages[-1] for shard in shards)))
        if len(shards) > 1:
            shards = [shard.with_own_operators() for shard in shards]
        self.lines = [ShardLine(shard, index) for index, shard in enumerate(shards)]
        self._requests: list[_Request] = []
        self._unsaved: list[str] = []

    def bind(self, metrics: MetricsContext, consumer: Stage | None) -> None:
        metrics.root.gatherers.add(self)

    def awaits(self, actor: Any) -> bool:
        return any(line.actor is actor for line, _ in self._requests)

    def _take_answered(self) -> _Request | None:
        """The oldest request that can be received without blocking."""
        refs = [call.ref for _, call in self._requests if call is not None]
        done: list[Any] = []
        if refs:
            import ray

            done, _ = ray.wait(refs, num_returns=len(refs), timeout=0)
        for index, (_, call) in enumerate(self._requests):
            if call is None or call.ref in done:
                return self._requests.pop(index)
        return None

    def _actor_wait(self) -> ActorWait:
        shards = ", ".join(map(str, sorted({line.index for line, _ in self._requests})))
        calls = [call for _, call in self._requests if call is not None]
        return ActorWait(f"an item from shard {shards} of {self.inputs[0].name}", calls)

    def get_state(self) -> dict[str, Any]:
        """The state of each shard's stages. Items still on their way are not part of it."""
        shards = [line.ask("get_state") for line in self.lines]
        self._unsaved = list(dict.fromkeys(n for shard in shards for n in shard["unsaved"]))
        return {"shards": shards}

    def unsaved(self) -> list[str]:
        """What the shards said when they last gave their state."""
        return self._unsaved

    def set_state(self, state: Any) -> list[str]:
        self._requests.clear()
        notices = []
        for line, saved in zip(self.lines, state["shards"], strict=False):
            line.ended = False
            notices += line.ask("set_state", saved)
        return notices

    def close(self) -> None:
        self._requests.clear()
        for line in self.lines:
            line.close()


class GatherRounds(_Gather):
    """One item from every shard, as a list. It asks only when pulled, so it never works ahead."""

    def __init__(self, shards: Sequence[Shard], name: str = "batch_across_shards") -> None:
        super().__init__(name, shards)
        self._arrived: dict[int, Any] = {}

    def produce(self) -> Any:
        arrivals = self._next_round()
        if isinstance(arrivals, Signal):
            return arrivals
        current_metrics().current_actor = arrivals[0][1] if len(self.lines) == 1 else None
        return [item for item, _ in arrivals]

    def set_state(self, state: Any) -> list[str]:
        self._arrived = {}
        return super().set_state(state)

    def _next_round(self) -> Signal | list[tuple[Any, Any]]:
        asked = {line.index for line, _ in self._requests} | self._arrived.keys()
        for line in self.lines:
            if not line.ended and line.index not in asked:
                self._requests.append((line, line.request()))
        while request := self._take_answered():
            line, call = request
            if (item := line.receive(call, self)) is not END:
                self._arrived[line.index] = item
        if self._requests:
            return NotReady(self._actor_wait(), keeps_turn=True)
        arrived, self._arrived = self._arrived, {}
        return [(arrived[index], self.lines[index].actor) for index in sorted(arrived)] or END


class GatherSync(GatherRounds):
    """The items of each round, one at a time and in shard order."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        super().__init__(shards, "gather_sync")
        self._pending: deque[tuple[Any, Any]] = deque()

    def produce(self) -> Any:
        if not self._pending:
            arrivals = self._next_round()
            if isinstance(arrivals, Signal):
                return arrivals
            self._pending.extend(arrivals)
        item, current_metrics().current_actor = self._pending.popleft()
        return item

    def get_state(self) -> dict[str, Any]:
        return {**super().get_state(), "pending": list(self._pending)}

    def set_state(self, state: Any) -> list[str]:
        self._pending = deque(state["pending"])
        return super().set_state(state)


class GatherAsync(_Gather):
    """Items as they arrive.

    An actor is asked again on the pull after its item, not at once. So the operators downstream
    can send it weights, or hold it, before it starts on more.
    """

    def __init__(self, shards: Sequence[Shard], num_async: int) -> None:
        self._num_async = check_count("num_async", num_async)
        super().__init__("gather_async", shards)

    def produce(self) -> Any:
        metrics = current_metrics()
        while True:
            in_flight = Counter(line for line, _ in self._requests)
            for depth in range(self._num_async):
                for line in self.lines:
                    if in_flight[line] <= depth and not (line.ended or metrics.is_held(line.actor)):
                        self._requests.append((line, line.request()))
            request = self._take_answered()
            if request is None:
                break
            line, call = request
            if (item := line.receive(call, self)) is not END:
                metrics.current_actor = line.actor
                return item
        waits: list[Wait] = [self._actor_wait()] if self._requests else []
        if held := [line for line in self.lines if not line.ended and metrics.is_held(line.actor)]:
            waits.append(
                Wait(
                    f"the release of shard {', '.join(str(line.index) for line in held)}",
                    lambda: not all(metrics.is_held(line.actor) for line in held),
                )
            )
        return NotReady(*waits) if waits else END
