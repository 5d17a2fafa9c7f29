"""A plan's calls to replay actors: the stage that draws from them, and calls without a result."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rollflow.batches.replay.shards import paged_state, restore_shards
from rollflow.core.errors import WorkerFailedError
from rollflow.dataflow.links import ActorLink, link_of
from rollflow.dataflow.metrics import current_metrics
from rollflow.dataflow.stage import Stage
from rollflow.dataflow.waiting import (
    LOST,
    SECONDS_BETWEEN_TIMEOUT_CHECKS,
    ActorCall,
    ActorWait,
    NotReady,
    Wait,
    finished_refs,
)
from rollflow.execution.replay_actors import WAITING_GROUP, ReplayLink

REPLAY_SHARD = "replay_shard"
REPLAY_RESTARTS = "replay_restarts"
"""How often a row's shard had been restarted when the row was drawn."""
NUM_REPLAY_ROWS_LOST = "num_replay_rows_lost"


class ShardLost(RuntimeError):
    """A replay actor has failed in the middle of a save or restore, and is being brought back."""


class AwaitsSamples(Wait):
    """The wait of a replay stage whose buffers all have too few rows to draw from."""


def _call(actor: Any, method: str, *arguments: Any) -> ActorCall:
    return ActorCall(getattr(actor, method).remote(*arguments), link_of(actor).restart_count)


def _result_of(link: ActorLink, call: ActorCall) -> Any:
    """Returns a call's result, or `LOST` if its actor has failed and is being brought back."""
    import ray

    if call.restart_count != link.restart_count:
        return LOST
    try:
        if (result := link.result_of(call)) is not LOST:
            link.delivered()
        return result
    except ray.exceptions.RayActorError as error:
        error.add_note("A replay actor has died, and its rows with it. Restore a checkpoint.")
        raise


def _check_timeouts(calls: Iterable[tuple[ActorCall, ActorLink]]) -> None:
    for call, link in calls:
        is_late = call.restart_count == link.restart_count and link.seconds_left(call.asked_at) <= 0
        if is_late and not finished_refs([call.ref]):
            link.handle_timeout()


def wait_for_actors(what: str, links: Sequence[ActorLink], calls: Iterable[ActorCall]) -> ActorWait:
    """Returns a wait for these calls or a restart. Raises if all the actors stay down too long."""
    if not any(link.is_up() for link in links) and links[0].seconds_left() <= 0:
        links[0].handle_timeout()
    restarts = [call for link in links for call in link.restart_calls()]
    return ActorWait(what, [*calls, *restarts], SECONDS_BETWEEN_TIMEOUT_CHECKS)


class UnawaitedCalls:
    """Calls to replay actors whose results nobody needs. Their errors are still raised."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._calls: dict[ActorCall, ActorLink] = {}

    def make(self, actor: Any, method: str, *arguments: Any) -> None:
        self._calls[_call(actor, method, *arguments)] = link_of(actor)

    def wait_for_room(self) -> NotReady | None:
        """Returns a `NotReady` if `most` calls are unfinished."""
        calls = dict(enumerate(self._calls))
        for number in current_metrics().scheduler.finished("stored", calls):
            _result_of(self._calls.pop(calls[number]), calls[number])
        if len(self._calls) >= self._most:
            _check_timeouts(self._calls.items())
            live = self._calls.items()
            self._calls = {c: link for c, link in live if c.restart_count == link.restart_count}
        if len(self._calls) < self._most:
            return None
        links = list(self._calls.values())
        return NotReady(wait_for_actors("its replay actors to catch up", links, self._calls))

    def finish(self) -> None:
        """Waits for them all. The death of an actor that stays dead is left for the next call."""
        for call, link in self._calls.items():
            with _ignoring_deaths():
                _result_of(link, call)


def _ignoring_deaths() -> contextlib.AbstractContextManager[None]:
    import ray

    return contextlib.suppress(ray.exceptions.RayActorError, ShardLost, WorkerFailedError)


class ShardedReplay(Stage):
    """The source stage that draws from replay actors, with `num_async` draws in flight on each.

    An actor that has too few rows is asked only to report when it has enough.
    """

    has_state = True

    def __init__(self, actors: Sequence[Any], num_async: int) -> None:
        super().__init__("Replay")
        self._actors = actors
        self._links = [link_of(actor) for actor in actors]
        self._num_async = num_async
        self._num_dead = 0
        self._draws: dict[ActorCall, int] = {}
        self._waits: dict[ActorCall, int] = {}

    def _ask(self) -> None:
        for calls in (self._draws, self._waits):
            for call, shard in list(calls.items()):
                if call.restart_count != self._links[shard].restart_count:
                    del calls[call]
        in_flight = Counter(self._draws.values())
        up = [shard for shard, link in enumerate(self._links) if link.is_up()]
        for depth in range(self._num_async):
            for shard in up:
                if in_flight[shard] <= depth and shard not in self._waits.values():
                    self._draws[_call(self._actors[shard], "replay")] = shard

    def _wait_for(self, shard: int) -> None:
        if shard not in self._waits.values():
            method = self._actors[shard].wait_until_ready.options(concurrency_group=WAITING_GROUP)
            self._waits[ActorCall(method.remote(), self._links[shard].restart_count)] = shard

    def produce(self) -> Any:
        metrics, batch = current_metrics(), None
        while batch is None or batch is LOST:
            _check_timeouts((call, self._links[shard]) for call, shard in self._draws.items())
            self._ask()
            for link in self._links:
                if isinstance(link, ReplayLink):
                    metrics.counters[NUM_REPLAY_ROWS_LOST] += link.take_rows_lost()
            calls = dict(enumerate((*self._waits, *self._draws)))
            if not (done := metrics.scheduler.finished("drawn", calls)):
                wait = wait_for_actors(
                    "a batch from its replay actors", self._links, calls.values()
                )
                return NotReady(wait, *([] if self._draws else [AwaitsSamples("more rows")]))
            is_draw = (call := calls[done[0]]) in self._draws
            shard = (self._draws if is_draw else self._waits).pop(call)
            batch = _result_of(self._links[shard], call)
            if is_draw and batch is None:
                self._wait_for(shard)
        self._ask()
        for rows in batch.policy_batches.values():
            rows[REPLAY_SHARD] = np.full(rows.count, shard)
            rows[REPLAY_RESTARTS] = np.full(rows.count, call.restart_count)
        metrics.current_actor = self._actors[shard]
        return batch

    def get_state(self) -> list[Any]:
        """Returns each shard's state. A dead one is left out, so that the rest can be saved."""
        states = []
        for actor, link in zip(self._actors, self._links, strict=True):
            with _ignoring_deaths():
                if not link.has_ended and link.is_up():
                    states.append(paged_state(functools.partial(_call_shard, actor)))
        self._num_dead = len(self._actors) - len(states)
        return states

    def unsaved(self) -> list[str]:
        return ["A replay actor has died, and its rows with it."] if self._num_dead else []

    def set_state(self, state: Any) -> None:
        self._draws.clear()
        self._waits.clear()
        restarting = [link for link in self._links if isinstance(link, ReplayLink)]
        calls = [functools.partial(_call_shard, actor) for actor in self._actors]
        while True:
            with contextlib.suppress(ShardLost):  # It is brought back, and filled again.
                for link in restarting:
                    link.await_restart()
                restore_shards(state if isinstance(state, list) else [state], calls)
                for link in restarting:
                    link.set_rows(_call_shard(link.actor, "get_outline")["held"])
                return


def _call_shard(actor: Any, method: str, *arguments: Any) -> Any:
    if (result := _result_of(link_of(actor), _call(actor, method, *arguments))) is LOST:
        raise ShardLost("A replay actor has failed while its rows were being copied.")
    return result
