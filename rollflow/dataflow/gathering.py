"""Stages that bring the items of a parallel iterator to the driver."""

import math
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

from rollflow.core.errors import check_count
from rollflow.dataflow.metrics import MetricsContext, current_metrics
from rollflow.dataflow.shards import Shard, ShardClient
from rollflow.dataflow.stage import BufferedItem, Stage, restored_items
from rollflow.dataflow.waiting import END, LOST, ActorCall, ActorWait, NotReady, Signal, Wait

_Request = tuple[ShardClient, ActorCall | None]


class _Gather(Stage):
    """Requests items from shards, and keeps track of the requests in flight."""

    waits_on_stages = True
    has_state = True

    def __init__(self, name: str, shards: Sequence[Shard]) -> None:
        super().__init__(name, list(dict.fromkeys(shard.stages[-1] for shard in shards)))
        if len(shards) > 1:
            shards = [shard.with_own_operators() for shard in shards]
        self.clients = [ShardClient(shard, index) for index, shard in enumerate(shards)]
        self._requests: list[_Request] = []
        self._unsaved: list[str] = []
        self._rounds = 0

    def rounds(self) -> int:
        return self._rounds

    def bind(self, metrics: MetricsContext, consumer: Stage | None) -> None:
        metrics.scheduler.gatherers.add(self)

    def awaits(self, actor: Any) -> bool:
        return any(client.actor is actor for client, _ in self._requests)

    def _usable(self) -> list[ShardClient]:
        """Returns the clients that can be asked, and drops the requests lost in a restart."""
        usable = [client for client in self.clients if not client.ended and client.link.is_up()]
        self._requests = [(c, call) for c, call in self._requests if not (call and c.lost(call))]
        return usable

    def _down(self, usable: Sequence[ShardClient]) -> list[ShardClient]:
        return [client for client in self.clients if not client.ended and client not in usable]

    def _done(self) -> list[Any]:
        if not (refs := [call.ref for _, call in self._requests if call is not None]):
            return []
        import ray

        return ray.wait(refs, num_returns=len(refs), timeout=0)[0]

    def num_answered(self) -> int:
        return len(self._done())

    def _take_answered(self) -> _Request | None:
        """Removes and returns the oldest request that can be received without blocking."""
        done = self._done()
        answered = [(c, call) for c, call in self._requests if call is None or call.ref in done]
        # Checked even while others answer, or a hung actor would go unnoticed in a busy plan.
        for client, call in self._requests:
            is_late = call is not None and client.is_late(call)
            if is_late and all(client is not other for other, _ in answered):
                client.link.handle_timeout()
        for client, call in answered:
            if not (call and client.lost(call)):
                self._requests.remove((client, call))
                return client, call
        return None

    def _actor_wait(self, usable: Sequence[ShardClient]) -> ActorWait | None:
        """Returns a wait for the requests in flight and the actors that are down, if any."""
        down = self._down(usable)
        asked = [(client, call) for client, call in self._requests if call is not None]
        if not down and not asked:
            return None
        left = [client.link.seconds_left(call.asked_at) for client, call in asked]
        for client in () if usable else down:
            left.append(client.link.seconds_left())
            if left[-1] <= 0:
                client.link.handle_timeout()
        shards = sorted({client.index for client, _ in asked} | {client.index for client in down})
        return ActorWait(
            f"an item from shard {', '.join(map(str, shards))} of {self.inputs[0].name}",
            [call for _, call in asked] + [client.link.restart_call() for client in down],
            max(min(left, default=math.inf), 0),
        )

    def _has_lost_any(self) -> bool:
        return any(call and client.lost(call) for client, call in self._requests)

    def get_state(self) -> dict[str, Any]:
        """Returns the state of each shard's stages, without the items in flight."""
        answers = [client.ask("get_state") for client in self.clients]
        shards = [None if answer is LOST else answer for answer in answers]
        self._unsaved = list(dict.fromkeys(n for s in shards if s for n in s["unsaved"]))
        return {"shards": shards}

    def unsaved(self) -> list[str]:
        """Returns what the shards left out of the last `get_state`."""
        return self._unsaved

    def set_state(self, state: Any) -> list[str]:
        for client, _ in self._requests:
            client.unpacker.abandon()
        self._requests.clear()
        notices = []
        for client, saved in zip(self.clients, state["shards"], strict=False):
            client.ended = False
            if saved is not None and (said := client.ask("set_state", saved)) is not LOST:
                notices += said
        return notices

    def close(self) -> None:
        self._requests.clear()
        for client in self.clients:
            client.close()


class GatherRounds(_Gather):
    """Gives a list of one item from every shard. It asks only when pulled, never ahead of time.

    A round goes on without a shard whose actor is down.
    """

    def __init__(self, shards: Sequence[Shard], name: str = "batch_across_shards") -> None:
        super().__init__(name, shards)
        self._arrived: dict[int, BufferedItem] = {}
        self._skipped: set[int] = set()

    def produce(self) -> Any:
        arrivals = self._next_round()
        if isinstance(arrivals, Signal):
            return arrivals
        _, actor, begins_round = arrivals[0]
        current_metrics().current_actor = actor if len(self.clients) == 1 else None
        self._rounds += begins_round
        return [item for item, _, _ in arrivals]

    def set_state(self, state: Any) -> list[str]:
        self._arrived, self._skipped = {}, set()
        return super().set_state(state)

    def _next_round(self) -> Signal | list[BufferedItem]:
        if len(self.clients) == 1 and not (only := self.clients[0]).is_remote:
            # Nothing can be late or lost, and short fragments would feel the bookkeeping.
            item = END if only.ended else only.receive(only.request(), self)
            return END if item is END else [(item, only.actor, only.began_round)]
        while True:
            usable = self._ask_for_the_round()
            while request := self._take_answered():
                client, call = request
                if (item := client.receive(call, self)) is LOST:
                    self._skipped.add(client.index)
                    break
                if item is not END:
                    self._arrived[client.index] = item, client.actor, client.began_round
            if request is not None or self._has_lost_any():
                continue
            if not self._requests:
                arrived, self._arrived, self._skipped = self._arrived, {}, set()
                if arrived:
                    return [arrived[index] for index in sorted(arrived)]
                if any(not client.ended for client in usable):
                    continue
            wait = self._actor_wait(usable)
            return END if wait is None else NotReady(wait, keeps_turn=True)

    def _ask_for_the_round(self) -> list[ShardClient]:
        """Asks each shard that owes this round an item. One that fails is skipped for the round."""
        was_asked = {client.index for client, _ in self._requests}
        usable = self._usable()
        asked = {client.index for client, _ in self._requests}
        self._skipped |= (was_asked - asked) | {x.index for x in self.clients if x not in usable}
        for client in usable:
            if client.index not in asked | self._skipped | self._arrived.keys():
                self._requests.append((client, client.request()))
        return usable


class GatherSync(GatherRounds):
    """Gives the items of each round one at a time, in shard order."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        super().__init__(shards, "gather_sync")
        self._pending: deque[BufferedItem] = deque()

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
    """Gives items as they arrive.

    An actor is asked again on the pull after its item, not at once. So the operators downstream
    can send it weights, or hold it, before it starts on more.
    """

    def __init__(self, shards: Sequence[Shard], num_async: int) -> None:
        self._num_async = check_count("num_async", num_async)
        super().__init__("gather_async", shards)

    def produce(self) -> Any:
        scheduler = current_metrics().scheduler
        while True:
            usable = self._usable()
            free = [client for client in usable if client.actor not in scheduler.held]
            if not free and self._down(usable):
                free = usable  # The held actors would be waiting for one that is down.
            in_flight = Counter(client for client, _ in self._requests)
            for depth in range(self._num_async):
                for client in free:
                    if in_flight[client] <= depth:
                        self._requests.append((client, client.request()))
            if request := self._take_answered():
                client, call = request
                if (item := client.receive(call, self)) is not END and item is not LOST:
                    scheduler.current_actor = client.actor
                    self._rounds += client.began_round
                    return item
            elif not self._has_lost_any():
                break
        waits: list[Wait] = [wait] if (wait := self._actor_wait(usable)) else []
        if held := [client for client in usable if client not in free]:
            what = f"the release of shard {', '.join(str(client.index) for client in held)}"
            waits.append(Wait(what, lambda: any(c.actor not in scheduler.held for c in held)))
        return NotReady(*waits) if waits else END
