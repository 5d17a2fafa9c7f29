"""Stages that bring the items of a parallel iterator to the driver."""

import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from rollflow.core.errors import check_count
from rollflow.dataflow.metrics import MetricsContext, current_metrics
from rollflow.dataflow.shards import Shard, ShardClient
from rollflow.dataflow.stage import BufferedItem, Stage, restored_items
from rollflow.dataflow.waiting import (
    END,
    LOST,
    NOT_YET,
    SECONDS_BETWEEN_TIMEOUT_CHECKS,
    ActorCall,
    ActorWait,
    NotReady,
    Signal,
    Wait,
    finished_refs,
)


class _Gather(Stage):
    """Requests items from shards, and keeps track of the requests in flight."""

    waits_on_stages = True
    has_state = True

    def __init__(self, name: str, shards: Sequence[Shard]) -> None:
        super().__init__(name, list(dict.fromkeys(shard.stages[-1] for shard in shards)))
        if len(shards) > 1:
            shards = [shard.with_own_operators() for shard in shards]
        self.clients = [ShardClient(shard, index) for index, shard in enumerate(shards)]
        self._answered: deque[tuple[ShardClient, ActorCall]] = deque()
        self._next_check = 0.0
        self._unsaved: list[str] = []
        self._rounds = 0

    def rounds(self) -> int:
        return self._rounds

    def bind(self, metrics: MetricsContext, consumer: Stage | None) -> None:
        metrics.scheduler.gatherers.add(self)

    def awaits(self, actor: Any) -> bool:
        return any(client.actor is actor and client.calls for client in self.clients)

    def _usable(self) -> list[ShardClient]:
        return [client for client in self.clients if client.is_usable()]

    def _down(self, usable: Sequence[ShardClient]) -> list[ShardClient]:
        if len(usable) == len(self.clients):
            return []
        return [client for client in self.clients if not client.ended and client not in usable]

    def num_answered(self) -> int:
        remote = (client for client in self.clients if client.is_remote)
        return len(finished_refs([call.ref for client in remote for call in client.calls]))

    def _next_answered(self, usable: Sequence[ShardClient]) -> ShardClient | None:
        """Returns a client whose oldest request has been answered, taking them in turn."""
        if not self._answered:
            # Checked even while others answer, or a hung actor would go unnoticed in a busy plan.
            if time.monotonic() >= self._next_check:
                self._check_timeouts(usable)
            asked = [client for client in self.clients if client.calls]
            oldest = {client.index + 1: client.calls[0] for client in asked if client.is_remote}
            done = current_metrics().scheduler.finished("gather", oldest)
            answered = [self.clients[number - 1] for number in done]
            answered += [client for client in asked if not client.is_remote]
            self._answered.extend((client, client.calls[0]) for client in answered)
        while self._answered:
            client, call = self._answered.popleft()
            if client.calls and client.calls[0] is call and not client.has_lost_requests():
                return client
        return None

    def _check_timeouts(self, usable: Sequence[ShardClient]) -> None:
        self._next_check = time.monotonic() + SECONDS_BETWEEN_TIMEOUT_CHECKS
        for client in self.clients:
            if client.is_remote and client.calls and not client.has_lost_requests():
                call = client.calls[0]
                if client.link.seconds_left(call.asked_at) <= 0 and not finished_refs([call.ref]):
                    client.link.handle_timeout()
        for client in () if usable else self._down(usable):
            if client.link.seconds_left() <= 0:
                client.link.handle_timeout()

    def _actor_wait(self, usable: Sequence[ShardClient]) -> ActorWait | None:
        """Returns a wait for the requests in flight and the actors that are down, if any."""
        down, asked = self._down(usable), [client for client in self.clients if client.calls]
        if not down and not asked:
            return None
        shards = ", ".join(map(str, sorted({client.index for client in asked + down})))
        calls = [client.calls[0] for client in asked if client.is_remote]
        calls += [call for client in down for call in client.link.restart_calls()]
        what = f"an item from shard {shards} of {self.inputs[0].name}"
        return ActorWait(what, calls, SECONDS_BETWEEN_TIMEOUT_CHECKS)

    def _has_lost_any(self) -> bool:
        return any(client.has_lost_requests() for client in self.clients)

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
        for client in self.clients:
            client.start_over()
        notices = []
        for client, saved in zip(self.clients, state["shards"], strict=False):
            client.ended = False
            if saved is not None and (said := client.ask("set_state", saved)) is not LOST:
                notices += said
        return notices

    def close(self) -> None:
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
            if only.ended:
                return END
            only.request()
            item = only.receive(self)
            return END if item is END else [(item, only.actor, only.began_round)]
        while True:
            usable = self._ask_for_the_round()
            if client := self._next_answered(usable):
                if (item := client.receive(self)) is LOST:
                    self._skipped.add(client.index)
                elif item is not END and item is not NOT_YET:
                    self._arrived[client.index] = item, client.actor, client.began_round
            elif self._has_lost_any():
                continue
            if not any(one.calls for one in self.clients) and not self._owing(usable):
                arrived, self._arrived, self._skipped = self._arrived, {}, set()
                for one in self.clients:  # In this order, so that sums do not depend on timing.
                    one.pass_on_reports()
                if arrived:
                    return [arrived[index] for index in sorted(arrived)]
                if any(not one.ended for one in usable):
                    continue
            if client is None:
                wait = self._actor_wait(usable)
                return END if wait is None else NotReady(wait, keeps_turn=True)

    def _owing(self, usable: Sequence[ShardClient]) -> list[ShardClient]:
        """Returns the clients that have yet to be asked for their item of this round."""
        settled = self._skipped | self._arrived.keys()
        return [c for c in usable if not (c.calls or c.ended or c.index in settled)]

    def _ask_for_the_round(self) -> list[ShardClient]:
        """Asks each shard that owes this round an item. One that fails is skipped for the round."""
        self._skipped |= {c.index for c in self.clients if c.calls and c.has_lost_requests()}
        usable = self._usable()
        self._skipped |= {client.index for client in self._down(usable)}
        for client in self._owing(usable):
            client.request()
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
        held = (scheduler := current_metrics().scheduler).held
        while True:
            usable = self._usable()
            free = [c for c in usable if c.actor not in held] if held else usable
            if not free and self._down(usable):
                free = usable  # The held actors would be waiting for one that is down.
            for client in free:
                while len(client.calls) < self._num_async:
                    client.request()
            if answered := self._next_answered(usable):
                item = answered.receive(self)
                answered.pass_on_reports()
                if item is not END and item is not LOST and item is not NOT_YET:
                    scheduler.current_actor = answered.actor
                    self._rounds += answered.began_round
                    return item
            elif not self._has_lost_any():
                break
        waits: list[Wait] = [wait] if (wait := self._actor_wait(usable)) else []
        if held and (paused := [client for client in usable if client not in free]):
            what = f"the release of shard {', '.join(str(client.index) for client in paused)}"
            waits.append(Wait(what, lambda: any(c.actor not in held for c in paused)))
        return NotReady(*waits) if waits else END
