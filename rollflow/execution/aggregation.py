"""Aggregators: actors that gather the workers' fragments, so that the driver gets whole batches.

An aggregator makes its workers' requests in the driver's place. Weights and other messages for
them travel with the driver's request to the aggregator. Their reports and failures come back with
its answer, and the driver handles those as it would its own.
"""

from __future__ import annotations

import math
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rollflow.batches import Batch
from rollflow.core.errors import ConfigError, check_count
from rollflow.core.ray_runtime import is_actor, node_id
from rollflow.core.settings import Config
from rollflow.dataflow import ParallelIterator, from_actors
from rollflow.dataflow.gathering import GatherAsync
from rollflow.dataflow.links import ActorRestarted, link_of, register_link
from rollflow.dataflow.messages import Message, MessageReceiver, Outbox, Posted, numbered
from rollflow.dataflow.metrics import current_metrics
from rollflow.dataflow.shards import NoItemYet, RemoteStage, Shard
from rollflow.dataflow.waiting import LOST, ActorCall
from rollflow.execution.common import count_sampled
from rollflow.workers import WorkerSet
from rollflow.workers.actors import ActorStarter, near, stop_actors
from rollflow.workers.calls import call_all
from rollflow.workers.health import RestartingLink
from rollflow.workers.worker_link import WorkerLink

# An aggregator answers at least this often, so that it gets new weights and is not taken for hung.
_LONGEST_SILENCE_S = 1.0


def AggregatedRollouts(
    workers: WorkerSet, num_aggregators: int, *, num_async: int = 2
) -> ParallelIterator[Batch]:
    """Returns the remote workers' fragments as a stream with one shard for each new aggregator.

    Add the stages that are to run there, such as `combine(ConcatBatches(size))`, and then gather.
    Each aggregator keeps `num_async` requests in flight per worker, on the node that most of its
    workers are on. Weights that are sent to an aggregator go to its workers. The aggregators stop
    with the workers. They hold no policy, and always ask ahead, however you gather from them.
    """
    count, remotes = check_count("num_aggregators", num_aggregators), workers.remote_workers()
    check_count("num_async", num_async)
    if count > len(remotes) or not all(map(is_actor, remotes)):
        raise ConfigError(
            f"Each of {count} aggregators needs a remote worker, but there are "
            f"{sum(map(is_actor, remotes))}. Raise 'num_workers', or use fewer aggregators."
        )
    links: list[Any] = [link_of(worker) for worker in remotes]
    if workers.aggregators:
        raise ConfigError("These workers have aggregators already. Use duplicate() on that stream.")
    places = ["" if node is LOST else node for node in call_all(remotes, "apply", _node_of)]
    groups = np.array_split(np.argsort(places, kind="stable"), count)
    started: list[Any] = workers.aggregators
    workers.local_worker().on_stop(lambda: _stop_all(started))
    for number, group in enumerate(groups, start=1):
        [(node, _)] = Counter(places[index] for index in group).most_common(1)
        own = [links[index] for index in group]
        started.append(AggregatorLink(number, own, num_async, node or node_id()))
    stage = RemoteStage(f"aggregate({len(remotes)} workers)", [], [one.actor for one in started])
    return ParallelIterator([Shard(one.actor, iter, (), (stage,), False) for one in started])


def _node_of(worker: Any) -> str:
    return node_id()


def _stop_all(links: list[AggregatorLink]) -> None:
    stop_actors([link.actor for link in links])
    for link in links:
        for worker in link.workers:
            worker.for_aggregator = None
    links.clear()


class _WorkerUpdate(NamedTuple):
    """What the driver tells an aggregator of one worker."""

    restart_count: int | None
    """None while the worker is down."""
    messages: list[Posted]


class _WorkerNews(NamedTuple):
    """What an aggregator tells the driver of one worker."""

    reports: list[Any]
    """Those of the items that it has delivered since the last news."""
    restart_count: int | None
    failure: Exception | None


class AggregatorLink(RestartingLink):
    """Starts an aggregator for `workers`, and passes on what travels to and from them."""

    takes_reports = True

    def __init__(self, number: int, workers: list[WorkerLink], num_async: int, node: str) -> None:
        settings = workers[0].settings
        arguments = {"settings": dict(settings), "num_async": num_async, "key": uuid.uuid4().hex}
        restarts = settings["recreate_failed_workers"]
        self._starter = ActorStarter(Aggregator, arguments, restarts, **near(node))
        super().__init__(self._starter.start(), f"Aggregator {number}", settings)
        self.workers = workers
        self._told: list[int | None] = []
        """The workers' restart counts as the aggregator knows them. Empty if it knows nothing."""
        self._relayed_through = 0
        """It has been sent every message for its workers up to this number."""
        for worker in workers:
            worker.for_aggregator = {}
        register_link(self.actor, self)

    def recipients(self, actor: Any) -> list[Any]:
        return [worker.actor for worker in self.workers]

    def is_up(self) -> bool:
        each = [worker.is_up() for worker in self.workers]  # Asking brings a worker back.
        return super().is_up() and any(each)

    def restart_calls(self) -> list[ActorCall]:
        return super().restart_calls() + [c for one in self.workers for c in one.restart_calls()]

    def seconds_left(self, asked_at: float | None = None) -> float:
        if asked_at is not None or self.is_down:
            return super().seconds_left(asked_at)
        return max(worker.seconds_left() for worker in self.workers)

    def handle_timeout(self) -> None:
        if not self.is_down and all(worker.is_down for worker in self.workers):
            self.workers[0].handle_timeout()
        super().handle_timeout()

    def start_over(self) -> None:
        if not self.has_ended and self.is_up():
            self.result_of(ActorCall(self.actor.start_over.remote(), self.restart_count))

    def _go_down(self, what: str, cause: Exception) -> None:
        self._told, self._relayed_through = [], 0
        super()._go_down(what, cause)

    def take_messages(self) -> Sequence[Posted]:
        counts = [None if worker.is_down else worker.restart_count for worker in self.workers]
        each = [
            [p for p in (worker.for_aggregator or {}).values() if p.number > self._relayed_through]
            for worker in self.workers
        ]
        if counts == self._told and not any(each):
            return ()
        for messages in each:
            messages.sort(key=lambda posted: posted.number)
        # Not arguments of its constructor, since Ray would warn that a restart may lack them.
        actors = None if self._told else {worker.name: worker.actor for worker in self.workers}
        posted = numbered(Message("update", list(map(_WorkerUpdate, counts, each)), actors))
        self._told, self._relayed_through = counts, posted.number
        return [posted]

    def reported(self, report: list[_WorkerNews], asked_at: float) -> None:
        for worker, news in zip(self.workers, report, strict=True):
            for own in news.reports:
                worker.reported(own, -math.inf)
            if news.reports:
                worker.delivered()
        for worker, (_, restart_count, failure) in zip(self.workers, report, strict=True):
            if failure is None or restart_count != worker.restart_count:
                continue
            if isinstance(failure, _Hung):
                worker.handle_timeout()
            elif not worker.handle_error(failure):
                self._told = []  # The worker is still up, and a further pull asks it again.
                raise failure


class _Hung(Exception):
    pass


class _RelayedLink(RestartingLink):
    """An aggregator's link to one of its workers. It leaves every failure to the driver.

    After a failure it is down until the driver's restart count for the worker has changed, which
    means that the driver has brought it back. Its own count only serves to drop lost requests.
    """

    takes_reports = True

    def __init__(self, actor: Any, name: str, settings: Config) -> None:
        super().__init__(actor, name, settings)
        self.is_down = True  # Until the driver says otherwise.
        self._drivers_count: int | None = None
        self._outbox = Outbox(actor)
        self._reports: list[Any] = []
        self.failure: Exception | None = None
        register_link(actor, self)

    def update(self, update: _WorkerUpdate) -> None:
        is_the_same_life = update.restart_count == self._drivers_count
        if not is_the_same_life:
            self._outbox.take()
            self._drivers_count, self.failure = update.restart_count, None
            self._begin_anew()
        if not is_the_same_life or self.failure is None:
            self.is_down = update.restart_count is None
        for posted in update.messages:
            self._outbox.add(posted)

    def start_over(self) -> None:
        self._reports = []

    def take_news(self) -> _WorkerNews:
        news = _WorkerNews(self._reports, self._drivers_count, self.failure)
        self._reports, self.failure = [], None
        return news

    def is_up(self) -> bool:
        return not self.is_down

    def restart_calls(self) -> list[ActorCall]:
        return []

    def take_messages(self) -> Sequence[Posted]:
        return self._outbox.take()

    def reported(self, report: Any, asked_at: float) -> None:
        self._reports.append(report)

    def handle_error(self, error: Exception) -> bool:
        self.is_down, self.failure = True, error
        self.restart_count += 1
        return True

    def handle_timeout(self) -> None:
        if not self.is_down:
            self.handle_error(_Hung())


class Aggregator(MessageReceiver):
    """The actor. It is an iterator over its workers' fragments, in the order of their arrival."""

    resumable = True

    def __init__(self, settings: Config, num_async: int, key: str) -> None:
        self._settings, self._num_async, self._key = settings, num_async, key
        self._links: list[_RelayedLink] = []
        self._answer_by = math.inf

    def update(self, updates: list[_WorkerUpdate], workers: dict[str, Any] | None) -> None:
        """Takes the driver's news. The first that an aggregator gets names its `workers`."""
        if not self._links:
            self._connect(workers)
        for link, update in zip(self._links, updates, strict=True):
            link.update(update)

    def _connect(self, workers: dict[str, Any] | None) -> None:
        if workers is None:
            raise ActorRestarted
        self._links = [_RelayedLink(actor, name, self._settings) for name, actor in workers.items()]
        fragments = from_actors(list(workers.values()), name="sample").for_each(count_sampled)
        # Under one key, so that a worker does not keep a shard for each life of this actor.
        shards = [shard._replace(key=self._key) for shard in fragments._shards]
        self._gather = GatherAsync(shards, self._num_async)

    def start_over(self) -> None:
        """Drops the fragments that it has asked for, and their reports."""
        for client in self._gather.clients if self._links else ():
            client.start_over()

    def take_report(self) -> list[_WorkerNews]:
        self._answer_by = math.inf
        return [link.take_news() for link in self._links]

    def __iter__(self) -> Aggregator:
        return self

    def __next__(self) -> Any:
        now = time.monotonic()
        self._answer_by = min(self._answer_by, now + _LONGEST_SILENCE_S)
        is_idle = all(link.is_down for link in self._links)
        if is_idle or now > self._answer_by or any(link.failure for link in self._links):
            raise NoItemYet
        item = self._gather.pull(None)
        current_metrics().current_actor = None  # A stage would keep it in its state.
        return item
