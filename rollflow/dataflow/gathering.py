"""Stages that bring the items of a parallel iterator to the driver."""

import math
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

from rollflow.core.errors import check_count
from rollflow.dataflow.metrics import MetricsContext, current_metrics
from rollflow.dataflow.shards import Shard, ShardClient
from rollflow.dataflow.stage import Held, Stage, restored_items
from rollflow.dataflow.waiting import END, LOST, ActorCall, ActorWait, NotReady, Signal, Wait

_Request = tuple[ShardClient, ActorCall | None]


class _Gather(Stage):
    waits_on_stages = True
    has_state = True

    def __init__(self, name: str, shards: Sequence[Shard]) -> None:
        super().__init__(name, list(dict.fromkeys(shard.stages[-1] for shard in shards)))
        if len(shards) > 1:
            shards = [shard.with_own_operators() for shard in shards]
        self.lines = [ShardClient(shard, index) for index, shard in enumerate(shards)]
        self._requests: list[_Request] = []
        self._unsaved: list[str] = []
        self._rounds = 0

    def rounds(self) -> int:
        return self._rounds

    def bind(self, metrics: MetricsContext, consumer: Stage | None) -> None:
        metrics.root.gatherers.add(self)

    def awaits(self, actor: Any) -> bool:
        return any(line.actor is actor for line, _ in self._requests)

    def _usable(self) -> list[ShardClient]:
        """The lines that can be asked. Requests that a failure has made void are dropped."""
        usable = [line for line in self.lines if not line.ended and line.link.is_up()]
        self._requests = [
            (line, call)
            for line, call in self._requests
            if not call or call.restart_count == line.link.restart_count
        ]
        return usable

    def _done(self) -> list[Any]:
        if not (refs := [call.ref for _, call in self._requests if call is not None]):
            return []
        import ray

        return ray.wait(refs, num_returns=len(refs), timeout=0)[0]

    def num_answered(self) -> int:
        return len(self._done())

    def _take_answered(self) -> _Request | None:
        """The oldest request that can be received without blocking."""
        done = self._done()
        answered = [at for at in self._requests if at[1] is None or at[1].ref in done]
        # Even while others answer, or a hung actor would go unnoticed in a busy plan.
        for line, call in self._requests:
            is_current = call is not None and call.restart_count == line.link.restart_count
            is_late = call is not None and line.link.seconds_left(call.asked_at) <= 0
            if is_current and is_late and all(line is not other for other, _ in answered):
                line.link.overdue()
        for line, call in answered:
            if call is None or call.restart_count == line.link.restart_count:
                self._requests.remove((line, call))
                return line, call
        return None

    def _actor_wait(self, usable: Sequence[ShardClient]) -> ActorWait | None:
        """For the requests in flight, and for actors that are down to come back."""
        down = [line for line in self.lines if not line.ended and line not in usable]
        asked = [(line, call) for line, call in self._requests if call is not None]
        if not down and not asked:
            return None
        left = [line.link.seconds_left(call.asked_at) for line, call in asked]
        for line in () if usable else down:
            left.append(line.link.seconds_left())
            if left[-1] <= 0:
                line.link.overdue()
        shards = sorted({line.index for line, _ in asked} | {line.index for line in down})
        return ActorWait(
            f"an item from shard {', '.join(map(str, shards))} of {self.inputs[0].name}",
            [call for _, call in asked] + [line.link.restart_call() for line in down],
            max(min(left, default=math.inf), 0),
        )

    def _has_lost_any(self) -> bool:
        return any(
            call and call.restart_count != line.link.restart_count for line, call in self._requests
        )

    def get_state(self) -> dict[str, Any]:
        """The state of each shard's stages. Items still on their way are not part of it."""
        answers = [line.ask("get_state") for line in self.lines]
        shards = [None if answer is LOST else answer for answer in answers]
        self._unsaved = list(dict.fromkeys(n for s in shards if s for n in s["unsaved"]))
        return {"shards": shards}

    def unsaved(self) -> list[str]:
        """What the shards said when they last gave their state."""
        return self._unsaved

    def set_state(self, state: Any) -> list[str]:
        self._forget_requests()
        notices = []
        for line, saved in zip(self.lines, state["shards"], strict=False):
            line.ended = False
            if saved is not None and (said := line.ask("set_state", saved)) is not LOST:
                notices += said
        return notices

    def _forget_requests(self) -> None:
        for line, _ in self._requests:
            line.abandon_slots()
        self._requests.clear()

    def close(self) -> None:
        self._requests.clear()
        for line in self.lines:
            line.close()


class GatherRounds(_Gather):
    """One item from every shard, as a list. It asks only when pulled, so it never works ahead.

    A round goes on without a shard whose actor is down.
    """

    def __init__(self, shards: Sequence[Shard], name: str = "batch_across_shards") -> None:
        super().__init__(name, shards)
        self._arrived: dict[int, Held] = {}
        self._excused: set[int] = set()

    def produce(self) -> Any:
        arrivals = self._next_round()
        if isinstance(arrivals, Signal):
            return arrivals
        _, actor, begins_round = arrivals[0]
        current_metrics().current_actor = actor if len(self.lines) == 1 else None
        self._rounds += begins_round
        return [item for item, _, _ in arrivals]

    def set_state(self, state: Any) -> list[str]:
        self._arrived, self._excused = {}, set()
        return super().set_state(state)

    def _next_round(self) -> Signal | list[Held]:
        while True:
            usable = self._ask_for_the_round()
            while request := self._take_answered():
                line, call = request
                if (item := line.receive(call, self)) is LOST:
                    self._excused.add(line.index)
                    break
                if item is not END:
                    self._arrived[line.index] = item, line.actor, line.began_round
            if request is not None or self._has_lost_any():
                continue
            if not self._requests:
                arrived, self._arrived, self._excused = self._arrived, {}, set()
                if arrived:
                    return [arrived[index] for index in sorted(arrived)]
                if any(not line.ended for line in usable):
                    continue
            wait = self._actor_wait(usable)
            return END if wait is None else NotReady(wait, keeps_turn=True)

    def _ask_for_the_round(self) -> list[ShardClient]:
        """One that is down, or fails, is not asked before the next round even if it is back."""
        was_asked = {line.index for line, _ in self._requests}
        usable = self._usable()
        asked = {line.index for line, _ in self._requests}
        self._excused |= (was_asked - asked) | {x.index for x in self.lines if x not in usable}
        for line in usable:
            if line.index not in asked | self._excused | self._arrived.keys():
                self._requests.append((line, line.request()))
        return usable


class GatherSync(GatherRounds):
    """The items of each round, one at a time and in shard order."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        super().__init__(shards, "gather_sync")
        self._pending: deque[Held] = deque()

    def produce(self) -> Any:
        if not self._pending:
            arrivals = self._next_round()
            if isinstance(arrivals, Signal):
                return arrivals
            self._pending.extend(arrivals)
        item, current_metrics().current_actor, begins_round = self._pending.popleft()
        self._rounds += begins_round
        return item

    def get_state(self) -> dict[str, Any]:
        return {**super().get_state(), "pending": list(self._pending)}

    def set_state(self, state: Any) -> list[str]:
        self._pending = restored_items(state["pending"])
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
            usable = self._usable()
            free = [line for line in usable if not metrics.is_held(line.actor)]
            if not free and any(not line.ended and line not in usable for line in self.lines):
                free = usable  # They are waiting for one that is down.
            in_flight = Counter(line for line, _ in self._requests)
            for depth in range(self._num_async):
                for line in free:
                    if in_flight[line] <= depth:
                        self._requests.append((line, line.request()))
            if request := self._take_answered():
                line, call = request
                if (item := line.receive(call, self)) is not END and item is not LOST:
                    metrics.current_actor = line.actor
                    self._rounds += line.began_round
                    return item
            elif not self._has_lost_any():
                break
        waits: list[Wait] = [wait] if (wait := self._actor_wait(usable)) else []
        if held := [line for line in usable if line not in free]:
            waits.append(
                Wait(
                    f"the release of shard {', '.join(str(line.index) for line in held)}",
                    lambda: not all(metrics.is_held(line.actor) for line in held),
                )
            )
        return NotReady(*waits) if waits else END
