"""`WorkerSet`: a local worker and any number of remote ones."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, ClassVar, TypeVar

from rollflow.core.notices import warn_once
from rollflow.core.ray_runtime import is_actor
from rollflow.dataflow.links import link_of, register_link
from rollflow.dataflow.metrics import RUNNING, MetricsContext, current_metrics, metrics_context
from rollflow.dataflow.waiting import LOST
from rollflow.policies.policy import for_acting
from rollflow.sampling.episodes import EpisodeSummary, FinishedEpisodes
from rollflow.workers.actors import ActorStarter, await_started, reserve, stop_actors
from rollflow.workers.calls import call_all, results_of, tell
from rollflow.workers.cluster import Bundle
from rollflow.workers.config import RemoteConfig
from rollflow.workers.health import RestartingLink
from rollflow.workers.league import for_actors
from rollflow.workers.league_changes import LeagueChanges
from rollflow.workers.league_member import LeagueMember
from rollflow.workers.policy_edits import EditTracker, apply_settings
from rollflow.workers.rollout_worker import RolloutWorker
from rollflow.workers.running_statistics import (
    add_statistics,
    changes_on_workers,
    merge_statistics,
    statistics_snapshot,
)
from rollflow.workers.weights import Snapshot, WeightSync
from rollflow.workers.worker_link import WorkerLink

T = TypeVar("T")

_LEAST_PATIENCE_S = 10.0


class WorkerSet(LeagueChanges):
    """A local worker that learns, and remote workers that sample. With none, the local one does.

    A "remote" worker that is a plain object is called in this process, which suits tests.
    Calls to all workers leave out any that is down.
    """

    worker_class: ClassVar[type[RolloutWorker]] = RolloutWorker

    def __init__(self, local_worker: Any, remote_workers: Sequence[Any] | None = None) -> None:
        self._local = local_worker
        self._remotes: list[Any] = []
        self._links: dict[Any, WorkerLink] = {}
        self.aggregators: list[RestartingLink] = []
        """The links to the actors that make these workers' requests, if any do."""
        self._starter: ActorStarter | None = None
        self._weight_sync = WeightSync(local_worker)
        self._edits = EditTracker(local_worker)
        self.remote_config = RemoteConfig.read(getattr(local_worker, "config", {}))
        """The settings for failures and transport, which the run's other actors follow too."""
        self._rebuilt_with: dict[str, Any] = {}
        self.metrics = MetricsContext()
        self.patience_s: float | None = None
        """How long a save waits for a silent worker. None goes by how long items have taken."""
        self.episode_listeners: list[Callable[[list[EpisodeSummary]], None]] = []
        """Functions that are given the episodes which `take_episodes` returns."""
        self._start_league()
        for worker in remote_workers or ():
            self._add(worker)

    def _add(self, worker: Any) -> None:
        self._remotes.append(worker)
        if not is_actor(worker):
            return
        on_statistics = functools.partial(add_statistics, self._local)
        if isinstance(link := link_of(worker), WorkerLink):  # It is in another set too.
            link.on_statistics = link.on_statistics if self._local is None else on_statistics
        else:
            reinitialize = functools.partial(
                _reinitialize, self._local, self._weight_sync, self._rebuilt_with
            )
            index = len(self._remotes)
            link = WorkerLink(worker, index, self.remote_config, reinitialize, on_statistics)
            register_link(worker, link)
        self._links[worker] = link

    def counting(self) -> AbstractContextManager[MetricsContext]:
        """Enters the running plan's metrics or, outside a plan, this set's own."""
        return metrics_context(RUNNING.get() or self.metrics)

    @classmethod
    def from_existing(
        cls, local_worker: Any, remote_workers: Sequence[Any] | None = None
    ) -> WorkerSet:
        """Returns a set of workers that already exist. The remote ones may be actor handles."""
        return cls(local_worker, remote_workers)

    @classmethod
    def start(cls, num_workers: int, num_cpus_per_worker: float = 1, **arguments: Any) -> WorkerSet:
        """Makes a local and `num_workers` remote `RolloutWorker(**arguments)`s, weights in sync."""
        workers = cls(cls.worker_class(**arguments))
        if num_workers:
            config = next(iter(workers._local.policy_map.values())).config
            gpus = 0 if config["_fake_gpus"] else config["num_gpus_per_worker"]
            workers.start_remotes(
                cls.worker_class, num_workers, num_cpus_per_worker, gpus, arguments
            )
        return workers

    def start_remotes(
        self, kind: type, count: int, cpus: float, gpus: float, arguments: Mapping[str, Any]
    ) -> None:
        """Adds `count` actors of the class `kind`, each with `cpus`, `gpus` and the local weights.

        If that fails, the whole set is stopped.
        """
        try:
            restarts = self.remote_config["recreate_failed_workers"]
            options = reserve(count, Bundle(cpus, gpus))
            self._starter = ActorStarter(kind, arguments, restarts, **options)
            for index in range(1, count + 1):
                self._add(self._starter.start(worker_index=index))
            # Faults in making the workers or their environments surface now, and as themselves.
            await_started([actor.foreach_env.remote(id) for actor in self._remotes], "workers")
            self.sync_weights()
        except BaseException:
            self.stop()
            raise

    def local_worker(self) -> RolloutWorker:
        """Returns the worker in this process, whose policies the plan updates."""
        return self._local

    def remote_workers(self) -> list[Any]:
        """Returns the remote workers in the order of their indexes, whether up or down."""
        return list(self._remotes)

    def healthy_workers(self) -> list[Any]:
        """Returns the remote workers that are not known to be down."""
        links = ((worker, link_of(worker)) for worker in self._remotes)
        return [worker for worker, link in links if not link.has_ended and link.is_up()]

    def await_healthy(self) -> None:
        """Waits until every remote worker is up."""
        for link in self._links.values():
            link.await_restart()

    @contextlib.contextmanager
    def skipping_unresponsive(self) -> Iterator[None]:
        """Treats actors that have died or hang as down for a block, so that a save can go on."""
        links = [*self._links.values(), *self.aggregators]
        links = [link for link in links if not link.has_ended and link.is_up()]
        usual_s = max((link.longest_wait_s for link in links), default=0)
        patience_s = self.patience_s or max(3 * usual_s, _LEAST_PATIENCE_S)
        pings = [link.ping() for link in links]
        try:
            for link, ping in zip(links, pings, strict=True):
                if not link.replies_to(ping, patience_s):
                    link.is_skipped = True
                    warn_once(f"{link.name} does not answer, so its episodes are not saved.")
            yield
        finally:
            for link in links:
                link.is_skipped = False

    def sampling_workers(self) -> list[Any]:
        """Returns the remote workers or, if there are none, the local one."""
        return self.remote_workers() or [self._local]

    def sync_weights(
        self,
        policies: Collection[str] | None = None,
        global_vars: Mapping[str, Any] | None = None,
        to: Sequence[Any] | None = None,
    ) -> None:
        """Sends the local weights to the remote workers, or to those in `to`, without waiting.

        Whatever a worker is asked next it does with these weights. Within a plan, they travel with
        that request. First, the workers' statistics are merged into the trained policies.
        """
        targets = [w for w in (self._remotes if to is None else to) if w is not self._local]
        if global_vars is not None:
            self._local.set_global_vars(global_vars)
        self._collect_statistics(targets)
        merge_statistics(self._local, policies)
        if targets:
            if replaced := self._edits.replaced():
                self.send_unmerged(replaced)
            self.send_weights(self._weight_sync.snapshot(policies), targets, global_vars)

    def send_unmerged(self, policies: Collection[str]) -> None:
        """Sends these policies' weights to every remote worker, without merging statistics."""
        if self._remotes:
            self.send_weights(self._weight_sync.snapshot(policies), self._remotes)

    def request_snapshot(self) -> Future[Snapshot]:
        """Returns a future of the local weights, with all the workers' statistics merged in.

        It does not wait for a learner thread, which takes the snapshot when its update ends.
        """
        self._collect_statistics(self._remotes)
        future: Future[Snapshot] = Future()

        def take(policies: list[Any]) -> None:
            if policies:
                policies[0].lock.when_free(lambda: take(policies[1:]))
                return
            try:
                with self._local.policies_locked():
                    merge_statistics(self._local)
                    future.set_result(self._weight_sync.snapshot())
            except Exception as error:
                future.set_exception(error)

        take(list(self._local.policy_map.values()))
        return future

    def send_weights(
        self, snapshot: Snapshot, to: Sequence[Any], global_vars: Mapping[str, Any] | None = None
    ) -> None:
        """Sends a snapshot to the workers in `to`, except any that have had a later one."""
        self._edits.sent |= snapshot.weights
        self._weight_sync.send(snapshot, to, global_vars)

    def sync_normalizers(self, worker: Any) -> None:
        """Exchanges running statistics with a worker that has weights of its own.

        Those are the normalizers' moments, and a model's buffers and attributes.
        """
        if any(p.normalizers.moments or p.buffers for p in self._local.policy_map.values()):
            self._collect_statistics([worker])
            merge_statistics(self._local)
            self._weight_sync.send(statistics_snapshot(self._local), [worker])

    def _collect_statistics(self, workers: Sequence[Any]) -> None:
        if workers and any(map(changes_on_workers, self._local.policy_map.values())):
            self._collect_reports(workers)
            for worker in workers:
                if not is_actor(worker):
                    add_statistics(self._local, worker.take_statistics())

    def _collect_reports(self, workers: Sequence[Any]) -> None:
        """Asks for the reports that have come with no item, as after a call of `sample`.

        An actor that is in the middle of a fragment is not waited for, or an asynchronous plan
        would run at its slowest worker's pace. Its report comes with that fragment.
        """
        is_busy = current_metrics().scheduler.is_busy
        links = [
            link
            for worker in workers
            if (link := self._links.get(worker)) and link.may_have_more_to_report()
            if link.for_aggregator is None and not is_busy(worker)
        ]
        reports = call_all([link.actor for link in links], "take_report")
        for link, report in zip(links, reports, strict=True):
            if report is not LOST:
                link.reported(report, time.monotonic())

    @contextlib.contextmanager
    def following_changes(self) -> Iterator[None]:
        """Wraps a block that runs the plan. First sends what a user changed on local policies."""
        # A learner thread's snapshots carry every policy, and only the learner needs settings.
        if self._remotes and not self._local.learner_threads:
            if changed := self._edits.changed():
                self._local.settle()
                self.send_unmerged(changed)
            if settings := self._edits.take_changed_settings():
                tell(self._remotes, "apply", apply_settings, settings)
        yield
        if self._remotes and not self._local.learner_threads:
            self._edits.accept_learned()

    def forget_changes(self) -> None:
        """Declares that each worker has the weights that it should have, as after a restore."""
        if self._remotes:
            self._edits.accept_all()

    def share_learner_state(self, to: Sequence[Any], source: Any = None) -> None:
        """Copies weights and optimizers from `source`, or the first remote worker, to `to`."""
        source = self._remotes[0] if source is None else source
        if source in to:
            return
        for states in results_of([source], "foreach_policy", lambda p, _: p.get_state()):
            unseeded = [{**state, "generators": [], "pending_moments": {}} for state in states]
            by_name = dict(zip(self._local.policy_map, unseeded, strict=True))
            call_all(to, "apply", _set_policy_states, by_name)

    def sample(self) -> list[Any]:
        """Returns one fragment from each worker that samples."""
        workers = self.sampling_workers()
        while not any(link_of(worker).is_up() for worker in workers):
            self._links[workers[0]].await_restart()
        fragments = call_all(workers, "sample")
        for worker, fragment in zip(workers, fragments, strict=True):
            if fragment is not LOST:
                link_of(worker).delivered()
        return [fragment for fragment in fragments if fragment is not LOST] or self.sample()

    def take_episodes(self, remote_workers: Sequence[Any] | None = None) -> FinishedEpisodes:
        """Returns the episodes that have ended since the last call, on these workers or all."""
        chosen = self._all() if remote_workers is None else remote_workers
        self._collect_reports(chosen)
        each = [self._links.get(worker, worker).take_episodes() for worker in chosen]
        summaries = [summary for finished in each for summary in finished.latest]
        for listener in self.episode_listeners:
            listener(summaries)
        return FinishedEpisodes(sum(finished.total for finished in each), summaries)

    def foreach_worker(self, fn: Callable[[RolloutWorker], T]) -> list[T]:
        """Returns `fn(worker)` for the local worker, and then for each remote one."""
        return results_of(self._all(), "apply", fn)

    def foreach_policy(self, fn: Callable[[Any, str], T]) -> list[T]:
        """Returns `fn(policy, policy_id)` for every policy of every worker, in one list."""
        return [x for each in self.foreach_worker(lambda w: w.foreach_policy(fn)) for x in each]

    def foreach_trainable_policy(self, fn: Callable[[Any, str], T]) -> list[T]:
        """Returns `fn(policy, policy_id)` for every worker's `policies_to_train`, in one list."""
        results = self.foreach_worker(lambda worker: worker.foreach_trainable_policy(fn))
        return [x for each in results for x in each]

    def get_states(self) -> list[dict[str, Any]]:
        """Returns each worker's state. One that is down gets the local policies, no episodes."""
        asked = [self._local, *self.healthy_workers()]
        results = dict(zip(asked, call_all(asked, "apply", lambda w: w.get_state()), strict=True))
        states = [results.get(worker, LOST) for worker in self._all()]
        policies = {name: for_acting(state) for name, state in states[0]["policies"].items()}
        blank: dict[str, Any] = {
            "policies": policies,
            "sampler": None,
            "generators": None,
            "env_statistics": None,
            "input": None,
            "output": None,
            "callbacks": {},
        }
        states = [copy.deepcopy(states[0] | blank) if one is LOST else one for one in states]
        for worker, state in zip(self._all(), states, strict=True):
            if link := self._links.get(worker):
                total, latest = link.episodes
                state["reported_episodes"] = [total, list(map(tuple, latest))]
        return states

    def set_reported_episodes(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Restores from `get_states` the episodes that had reached the driver, but no result."""
        each = itertools.chain(states, itertools.repeat({}))
        for worker, state in zip(self._all(), each, strict=False):
            if is_actor(worker):
                total, latest = state.get("reported_episodes", (0, []))
                summaries = [EpisodeSummary(*fields) for fields in latest]
                self._links[worker].episodes = FinishedEpisodes(total, summaries)

    def rebuild(self, **arguments: Any) -> None:
        """Makes every worker a new one with these arguments, on the actors that are running."""
        self.set_reported_episodes([])
        self._edits.sent.clear()
        self._rebuilt_with.update(arguments)  # Ray would restart an actor with its first ones.
        self.foreach_worker(lambda worker: worker.rebuild(**arguments))
        self._edits, self.episode_listeners = EditTracker(self._local), []
        self._start_league()
        self.remote_config.update(RemoteConfig.read(self._local.config))
        self.sync_weights()

    def call_each(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        """Calls a method with one argument per worker, the local worker's first."""
        pairs = zip(self._all(), arguments, strict=False)
        return [x for worker, argument in pairs for x in results_of([worker], method, argument)]

    def _all(self) -> list[Any]:
        return self._remotes if self._local is None else [self._local, *self._remotes]

    def stop(self) -> None:
        """Closes every environment, and ends the actors and any learner thread."""
        workers, self._remotes, self._links = self._all(), [], {}
        self._weight_sync.close()
        stop_actors([worker for worker in workers if is_actor(worker)], "stop")
        self._starter = None
        call_all([worker for worker in workers if not is_actor(worker)], "stop")


def _reinitialize(
    local: RolloutWorker, sync: WeightSync, arguments: dict[str, Any], actor: Any, restarts: int
) -> None:
    """Resets an actor after a failure, and sends it the league, the task and the weights.

    The weights are not recorded as sent, since the other workers may still lack a user's changes.
    """
    tell([actor], "reinitialize", restarts, arguments or None, key="reinitialize")
    if isinstance(local, LeagueMember):
        tell([actor], "change_league", for_actors(local.league._asdict()), True)
    if local.task is not None:
        tell([actor], "set_task", local.task, key="task")
    sync.send(sync.snapshot(), [actor], local.global_vars)


def _set_policy_states(worker: RolloutWorker, states: Mapping[str, Any]) -> None:
    for name, state in states.items():
        worker.get_policy(name).set_state(copy.deepcopy(state))
