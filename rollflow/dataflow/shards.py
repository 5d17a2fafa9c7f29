"""One actor's part of a parallel iterator: the stages it runs, and the driver's client for them."""

from __future__ import annotations

import copy
import math
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from rollflow.core.ray_compat import function_caller
from rollflow.core.ray_runtime import is_actor, ray_is_running
from rollflow.core.shared_memory import Address, Attachment
from rollflow.dataflow.links import ActorRestarted, link_of
from rollflow.dataflow.local import LocalIterator
from rollflow.dataflow.metrics import current_metrics
from rollflow.dataflow.serialized import SerializedItem, Unpacker, pack
from rollflow.dataflow.stage import RoundWatcher, Site, Stage
from rollflow.dataflow.waiting import END, LOST, ActorCall


class RemoteStage(Stage):
    """Represents, in the driver's graph, a stage that each actor runs. Its times are their sum."""

    def __init__(self, name: str, inputs: Sequence[Stage], actors: Sequence[Any]) -> None:
        super().__init__(name, inputs)
        if any(map(is_actor, actors)):
            self.copies = len(actors)
            self.place = f"{len(actors)} actor{'s' if len(actors) > 1 else ''}"


class Step(NamedTuple):
    """A call that an actor makes on its own `LocalIterator`."""

    method: str
    arguments: tuple[Any, ...]


class Shard(NamedTuple):
    """An actor, and the source and steps that it is to run."""

    actor: Any
    open_source: Callable[[Any], Iterable[Any]]
    steps: tuple[Step, ...]
    stages: tuple[RemoteStage, ...]
    owns_actor: bool

    def with_own_operators(self) -> Shard:
        """Copies the operators of an in-process shard, as sending them to an actor would."""
        return self if is_actor(self.actor) else self._replace(steps=copy.deepcopy(self.steps))


class Reply(NamedTuple):
    """An item, with what its stages did since the reply before."""

    items: list[Any]  # Empty once the shard has ended.
    profile: list[tuple[float, float, int]]
    counters: dict[str, Any]
    begins_round: bool
    packed: SerializedItem | None = None  # Holds `items`, if shared memory was offered.


class _Runner:
    """Runs a shard's stages, wherever its actor lives."""

    def __init__(
        self, source: Iterable[Any], steps: Sequence[Step], labels: Sequence[tuple[str, Site]]
    ) -> None:
        self.iterator: LocalIterator[Any] = LocalIterator(source)
        for step in steps:
            self.iterator = getattr(self.iterator, step.method)(*step.arguments)
        self.stages = self.iterator.stage.upstream()
        for stage, label in zip(self.stages, labels, strict=True):
            stage.name, stage.site = label
        self._counters_sent: dict[str, Any] = {}
        self._attachment = Attachment()
        self._watcher = RoundWatcher(self.iterator.stage)

    def reply(self) -> Reply:
        items = self.iterator.take(1)
        profile = [(stage.own_s, stage.waiting_s, stage.items) for stage in self.stages]
        for stage in self.stages:
            stage.reset_profile()
        counters = dict(self.iterator.shared_metrics.get().counters)
        changes = {key: n - self._counters_sent.get(key, 0) for key, n in counters.items()}
        self._counters_sent = counters
        return Reply(items, profile, changes, self._watcher.began_round())

    def packed_reply(self, slot: Address | None) -> Reply:
        reply = self.reply()
        return reply._replace(items=[], packed=pack(reply.items, slot, self._attachment))

    def get_state(self) -> dict[str, Any]:
        return self.iterator.get_state()

    def set_state(self, state: dict[str, Any]) -> list[str]:
        notices = self.iterator.set_state(copy.deepcopy(state))
        self._counters_sent = dict(self.iterator.shared_metrics.get().counters)
        return notices


# The runners of this process, when it is an actor. One actor may serve several iterators.
_runners: dict[str, _Runner] = {}


def _open(actor: Any, key: str, open_source: Callable[[Any], Iterable[Any]], *plan: Any) -> None:
    _runners[key] = _Runner(open_source(actor), *plan)


def _run(actor: Any, key: str, opened: None, method: str, *arguments: Any) -> Any:
    """Calls a runner's method. `opened` is `_open`'s result, so that its failure surfaces here."""
    if key not in _runners:
        return ActorRestarted("its process ended, and Ray has started a new one")
    return getattr(_runners[key], method)(*arguments)


def _close(actor: Any, key: str) -> None:
    if runner := _runners.pop(key, None):
        runner.iterator.close()


class ShardClient:
    """Makes the driver's calls to one shard. An object that is no actor runs in this process."""

    def __init__(self, shard: Shard, index: int) -> None:
        self.actor = shard.actor
        self.index = index
        self.ended = False
        self.began_round = False
        """Whether the item last received began a round."""
        self._shard = shard
        self.is_remote = is_actor(shard.actor)
        self._key = uuid.uuid4().hex
        self._opened: Any = None
        self._opened_at_restart = 0
        self.unpacker = Unpacker()
        self.link = link_of(shard.actor)

    def _open(self) -> Any:
        shard = self._shard
        if self._opened is None or self._opened_at_restart != self.link.restart_count:
            self._opened_at_restart = self.link.restart_count
            self.unpacker.abandon()
            plan = shard.steps, [(stage.name, stage.site) for stage in shard.stages]
            if self.is_remote:
                self._opened = self._call(_open, shard.open_source, *plan)
            else:
                self._opened = _Runner(shard.open_source(self.actor), *plan)
        return self._opened

    def request(self) -> ActorCall | None:
        """Asks for the next item. In this process nothing happens until `receive`."""
        opened = self._open()
        if not self.is_remote:
            return None
        if self.unpacker.is_worthwhile and self.link.least_shared_bytes() < math.inf:
            lease = self.unpacker.lease()
            ref = self._call(_run, opened, "packed_reply", lease and lease.address)
        else:
            ref, lease = self._call(_run, opened, "reply"), None
        self.link.asked(call := ActorCall(ref, self.link.restart_count, lease))
        return call

    def lost(self, call: ActorCall) -> bool:
        """Whether the actor has been restarted since the call was made."""
        return call.restart_count != self.link.restart_count

    def is_late(self, call: ActorCall) -> bool:
        """Whether the actor should have answered the call by now."""
        return not self.lost(call) and self.link.seconds_left(call.asked_at) <= 0

    def ask(self, method: str, *arguments: Any) -> Any:
        """Returns what a method of the shard's runner returns, or `LOST` if its actor is down."""
        if not self.is_remote:
            return getattr(self._open(), method)(*arguments)
        if self.link.has_ended or not self.link.is_up():
            return LOST
        answer = self._answer(ActorCall(self._call(_run, self._open(), method, *arguments)))
        # A copy, since what Ray delivers is read-only.
        return answer if answer is LOST else copy.deepcopy(answer)

    def _answer(self, call: ActorCall) -> Any:
        import ray

        try:
            return self.link.result_of(call)
        except ray.exceptions.RayActorError as error:
            error.add_note(f"The actor is that of shard {self.index}.")
            raise

    def receive(self, call: ActorCall | None, gatherer: Stage) -> Any:
        """Returns the item of a finished call, or `END`, or `LOST`."""
        if call is None:
            reply = self._opened.reply()
            gatherer.own_s -= sum(own + waiting for own, waiting, _ in reply.profile)
        elif (reply := self._answer(call)) is LOST:
            return LOST
        else:
            self.link.delivered()
            lease, call.lease = call.lease, None
            if reply.packed is not None:
                items = self.unpacker.unpack(reply.packed, lease, self.link.least_shared_bytes())
                reply = reply._replace(items=items)
        for stage, (own_s, waiting_s, items) in zip(self._shard.stages, reply.profile, strict=True):
            stage.own_s += own_s
            stage.waiting_s += waiting_s
            stage.items += items
        for key, change in reply.counters.items():
            current_metrics().counters[key] += change
        self.ended, self.began_round = not reply.items, reply.begins_round
        return END if self.ended else reply.items[0]

    def close(self) -> None:
        self.ended = True
        self.unpacker.abandon()
        if not self.is_remote:
            if self._opened is not None:
                self._opened.iterator.close()
        elif ray_is_running():
            import ray

            if self._shard.owns_actor:
                ray.kill(self.actor)
            elif self._opened is not None:
                self._call(_close)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function_caller(self.actor).remote(function, self._key, *arguments)
