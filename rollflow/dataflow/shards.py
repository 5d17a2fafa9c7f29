"""One actor's part of a parallel iterator: the stages it runs, and the driver's client for them."""

from __future__ import annotations

import copy
import math
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from rollflow.core.ray_compat import function_caller
from rollflow.core.ray_runtime import is_actor, ray_is_running
from rollflow.core.shared_memory import Address, Attachment
from rollflow.dataflow.links import ActorRestarted, link_of
from rollflow.dataflow.local import LocalIterator
from rollflow.dataflow.messages import send
from rollflow.dataflow.metrics import current_metrics
from rollflow.dataflow.serialized import Unpacker, pack
from rollflow.dataflow.stage import RoundWatcher, Site, Stage
from rollflow.dataflow.waiting import END, LOST, NOT_YET, ActorCall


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
    key: str | None = None
    """If given, the shard replaces any other with this key on its actor."""

    def with_own_operators(self) -> Shard:
        """Copies the operators of an in-process shard, as sending them to an actor would."""
        return self if is_actor(self.actor) else self._replace(steps=copy.deepcopy(self.steps))


class NoItemYet(Exception):
    """Raised by a shard's source to have its actor answer now, without an item."""


class Reply(NamedTuple):
    """An item, with what its stages did since the reply before."""

    items: list[Any] | None  # Empty once the shard has ended, and None after `NoItemYet`.
    profile: list[tuple[float, float, int]]
    counters: dict[str, Any]
    begins_round: bool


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
        self.attachment = Attachment()
        self._watcher = RoundWatcher(self.iterator.stage)

    def reply(self) -> Reply:
        try:
            items = self.iterator.take(1)
        except NoItemYet:
            items = None
        profile = [(stage.own_s, stage.waiting_s, stage.items) for stage in self.stages]
        for stage in self.stages:
            stage.reset_profile()
        counters = dict(self.iterator.shared_metrics.get().counters)
        changes = {key: n - self._counters_sent.get(key, 0) for key, n in counters.items()}
        self._counters_sent = counters
        return Reply(items, profile, changes, bool(items) and self._watcher.began_round())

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


def _runner(key: str) -> _Runner:
    if key not in _runners:
        raise ActorRestarted
    return _runners[key]


def _answer(actor: Any, key: str, slot: Address | None, with_report: bool) -> Any:
    reply = (runner := _runner(key)).reply()
    return pack((*reply, actor.take_report() if with_report else None), slot, runner.attachment)


def _run(actor: Any, key: str, opened: None, method: str, *arguments: Any) -> Any:
    """Calls a runner's method. `opened` is `_open`'s result, so that its failure surfaces here."""
    return getattr(_runner(key), method)(*arguments)


def _close(actor: Any, key: str) -> None:
    if runner := _runners.pop(key, None):
        runner.iterator.close()


_IN_THIS_PROCESS = ActorCall(None)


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
        self._key = shard.key or uuid.uuid4().hex
        self._opened: Any = None
        self._has_answered = False
        self.calls: deque[ActorCall] = deque()
        """The requests in flight, oldest first. One to this process has no ref."""
        self._reports: list[tuple[Any, float]] = []
        self._unpacker = Unpacker()
        self.link = link_of(shard.actor)
        self._restart_count = self.link.restart_count

    def is_usable(self) -> bool:
        """Whether it can be asked. It also forgets what a restart of the actor has lost."""
        is_up = not self.ended and self.link.is_up()
        if self._restart_count != self.link.restart_count:
            self._restart_count = self.link.restart_count
            self._opened, self._has_answered = None, False
            self.abandon_requests()
        return is_up

    def abandon_requests(self) -> None:
        self.calls.clear()
        self._unpacker.abandon()

    def _open(self) -> Any:
        shard = self._shard
        if self._opened is None:
            plan = shard.steps, [(stage.name, stage.site) for stage in shard.stages]
            if self.is_remote:
                self._opened = self._call(_open, shard.open_source, *plan)
            else:
                self._opened = _Runner(shard.open_source(self.actor), *plan)
            self.link.add_reader(self)
        return self._opened

    def request(self) -> None:
        """Asks a usable shard for an item. In this process nothing happens until `receive`."""
        opened, link = self._open(), self.link
        if not self.is_remote:
            self.calls.append(_IN_THIS_PROCESS)
            return
        lease = self._unpacker.lease() if link.least_shared_bytes() < math.inf else None
        request = _answer, self._key, lease and lease.address, link.takes_reports
        awaited = () if self._has_answered else (opened,)
        ref = send(self.actor, link.take_messages(), request, *awaited)
        self.calls.append(call := ActorCall(ref, link.restart_count, lease))
        link.asked(call)

    def has_lost_requests(self) -> bool:
        """Whether the actor has failed since `is_usable` was last called."""
        return self._restart_count != self.link.restart_count

    def ask(self, method: str, *arguments: Any) -> Any:
        """Returns what a method of the shard's runner returns, or `LOST` if its actor is down."""
        if not self.is_remote:
            return getattr(self._open(), method)(*arguments)
        if self.link.has_ended or not self.link.is_up():
            return LOST
        self.is_usable()
        answer = self._result_of(ActorCall(self._call(_run, self._open(), method, *arguments)))
        # A copy, since what Ray delivers is read-only.
        return answer if answer is LOST else copy.deepcopy(answer)

    def _result_of(self, call: ActorCall) -> Any:
        import ray

        try:
            return self.link.result_of(call)
        except ray.exceptions.RayActorError as error:
            error.add_note(f"The actor is that of shard {self.index}.")
            raise

    def receive(self, gatherer: Stage) -> Any:
        """Waits for the oldest request, and returns its item, or `END`, `LOST` or `NOT_YET`."""
        call = self.calls.popleft()
        if not self.is_remote:
            reply = self._opened.reply()
            gatherer.own_s -= sum(own + waiting for own, waiting, _ in reply.profile)
        elif (packed := self._result_of(call)) is LOST:
            return LOST
        else:
            self._has_answered = True
            self.link.delivered()
            lease, call.lease = call.lease, None
            *fields, report = self._unpacker.unpack(packed, lease, self.link.least_shared_bytes())
            reply = Reply(*fields)
            self._reports.append((report, call.asked_at))
        for stage, (own_s, waiting_s, items) in zip(self._shard.stages, reply.profile, strict=True):
            stage.own_s += own_s
            stage.waiting_s += waiting_s
            stage.items += items
        counters = current_metrics().counters
        for key, change in reply.counters.items():
            counters[key] += change
        if reply.items is None:
            self.pass_on_reports()
            return NOT_YET
        self.ended, self.began_round = not reply.items, reply.begins_round
        return END if self.ended else reply.items[0]

    def pass_on_reports(self) -> None:
        """Gives the actor's link the reports that have been received."""
        while self._reports:
            self.link.reported(*self._reports.pop(0))

    def start_over(self) -> None:
        """Drops all that is on its way, which a restored plan must not get."""
        self._reports.clear()
        if self.calls:
            self.abandon_requests()
        self.link.start_over()

    def close(self) -> None:
        self.ended = True
        self.abandon_requests()
        self.link.remove_reader(self)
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
