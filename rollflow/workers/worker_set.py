"""A local worker and any number of remote ones. Only here does it matter which is which."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from rollflow.core.notices import warn_once
from rollflow.core.ray_runtime import is_actor, ray_is_running
from rollflow.dataflow.links import link_of, register_link
from rollflow.dataflow.metrics import RUNNING, MetricsContext, current_metrics, metrics_context
from rollflow.dataflow.waiting import LOST
from rollflow.policies.policy import for_acting
from rollflow.sampling.episodes import FinishedEpisodes
from rollflow.workers.actors import worker_actor_class
from rollflow.workers.calls import WorkerFuture, call_all, results_of
from rollflow.workers.config import RemoteConfig
from rollflow.workers.health import LARGEST_INLINE_BYTES, WorkerLink
from rollflow.workers.rollout_worker import RolloutWorker
from rollflow.workers.sent_weights import SentWeights, apply_settings, is_trained
from rollflow.workers.weights import Snapshot, WeightsBuffer

T = TypeVar("T")

_CLOSING_TIME_S = 5.0
_LEAST_PATIENCE_S = 10.0


class WorkerSet:
    """The local worker learns. The remote ones sample; without any, the local one does.

    A "remote" worker that is a plain object is called in this process, which suits tests.
    Calls to all workers leave out any that is down.
    """

    def __init__(self, local_worker: Any, remote_workers: Sequence[Any] | None = None) -> None:
        self._local = local_worker
        self._remotes: list[Any] = []
        self._links: list[Any] = []
        self._awaited: dict[tuple[Any, str], WorkerFuture] = {}
        self._weights_buffer = WeightsBuffer()
        self._sent = SentWeights(local_worker)
        self._last_sent: dict[Any, int] = {}
        self._settings = RemoteConfig.read(getattr(local_worker, "config", {}))
        self._rebuilt_with: dict[str, Any] = {}
        self.metrics = MetricsContext()
        self.patience_s: float | None = None
        """How long a save waits for a silent worker. None goes by how long items have taken."""
        for worker in remote_workers or ():
            self._add(worker)

    def _add(self, worker: Any) -> None:
        self._remotes.append(worker)
        if is_actor(worker):
            reinitialize = functools.partial(_reinitialize, self._local, self._rebuilt_with)
            link = WorkerLink(worker, len(self._remotes), self._settings, reinitialize)
            self._links.append(register_link(worker, link))

    def counting(self) -> AbstractContextManager[MetricsContext]:
        """The running plan's metrics. Outside a plan this set's own, so that steps still add up."""
        return metrics_context(RUNNING.get() or self.metrics)

    @classmethod
    def from_existing(
        cls, local_worker: Any, remote_workers: Sequence[Any] | None = None
    ) -> WorkerSet:
        return cls(local_worker, remote_workers)

    _from_existing = from_existing

    @classmethod
    def start(cls, num_workers: int, num_cpus_per_worker: float = 1, **arguments: Any) -> WorkerSet:
        """Makes workers from `RolloutWorker`'s arguments, all with the same weights."""
        workers = cls(RolloutWorker(**arguments))
        if num_workers:
            config = next(iter(workers._local.policy_map.values())).config
            gpus_each = 0 if config["_fake_gpus"] else config["num_gpus_per_worker"]
            workers.start_remotes(
                RolloutWorker, num_workers, num_cpus_per_worker, gpus_each, arguments
            )
        return workers

    def start_remotes(
        self,
        kind: type,
        count: int,
        cpus_each: float,
        gpus_each: float,
        arguments: Mapping[str, Any],
    ) -> None:
        """Adds actors with the local weights. If that fails, the whole set is stopped."""
        import ray

        try:
            restarts = self._settings["recreate_failed_workers"]
            actors = worker_actor_class(kind, count, cpus_each, gpus_each, restarts)
            for index in range(1, count + 1):
                self._add(actors.remote(**{**arguments, "worker_index": index}))
            # Faults in making the workers or their environments surface now, and as themselves.
            ray.get([actor.foreach_env.remote(id) for actor in self._remotes])
            self.sync_weights()
        except BaseException:
            self.stop()
            raise

    def local_worker(self) -> RolloutWorker:
        return self._local

    def remote_workers(self) -> list[Any]:
        return list(self._remotes)

    def healthy_workers(self) -> list[Any]:
        """The remote workers that are not known to be down."""
        links = ((worker, link_of(worker)) for worker in self._remotes)
        return [worker for worker, link in links if not link.has_ended and link.is_up()]

    def await_healthy(self) -> None:
        """Waits until every remote worker is up."""
        for link in self._links:
            link.await_comeback()

    @contextlib.contextmanager
    def without_the_silent(self) -> Iterator[None]:
        """Within it, a worker that has died or hangs counts as down, so that a save can go on."""
        links = [link for link in self._links if not link.has_ended and link.is_up()]
        usual_s = max((link.longest_wait_s for link in links), default=0)
        patience_s = self.patience_s or max(3 * usual_s, _LEAST_PATIENCE_S)
        pings = [link.ping() for link in links]
        try:
            for link, ping in zip(links, pings, strict=True):
                if not link.answers(ping, patience_s):
                    link.is_excused = True
                    warn_once(
                        f"Worker {link.index} does not answer, so its episodes are not saved."
                    )
            yield
        finally:
            for link in links:
                link.is_excused = False

    def sampling_workers(self) -> list[Any]:
        return self.remote_workers() or [self._local]

    def sync_weights(
        self,
        policies: Collection[str] | None = None,
        global_vars: Mapping[str, Any] | None = None,
        to: Sequence[Any] | None = None,
    ) -> None:
        """Sends the local weights to the remote workers, or to those in `to`, without waiting.

        An actor takes calls in order, so whatever it is asked next it does with these weights.
        First, what those workers' normalisers have seen is merged into the trained policies'.
        """
        targets = [w for w in (self._remotes if to is None else to) if w is not self._local]
        if global_vars is not None:
            self._local.set_global_vars(global_vars)
        self._merge(self._collect_statistics(targets), policies)
        if targets:
            if replaced := self._sent.replaced():
                self.send_unmerged(replaced)
            self.send_weights(Snapshot(self._local.packed_weights(policies)), global_vars, targets)

    def send_unmerged(self, policies: Collection[str]) -> None:
        """Sends these policies' weights to every remote worker, just as they are."""
        if self._remotes:
            self.send_weights(Snapshot(self._local.packed_weights(policies)), None, self._remotes)

    def send_changes(self) -> None:
        """Sends what was changed on the local policies other than by the plan's updates."""
        # A learner thread's snapshots carry every policy, and only the learner needs settings.
        if not self._remotes or self._local.learner_threads:
            return
        if changed := self._sent.changed():
            self._local.settle()
            self.send_unmerged(changed)
        if settings := self._sent.take_changed_settings():
            for worker in self._remotes:
                WorkerFuture(worker, "apply", apply_settings, settings)

    @contextlib.contextmanager
    def following_changes(self) -> Iterator[None]:
        """For a block that runs the plan. The workers get what was changed by hand before it."""
        self.send_changes()
        yield
        if self._remotes and not self._local.learner_threads:
            self._sent.note_learned()

    def forget_changes(self) -> None:
        """Says that each worker has the weights that it should have, as after a restore."""
        if self._remotes:
            self._sent.forget_changes()

    def request_snapshot(self) -> Future[Snapshot]:
        """The local weights, with what all the normalisers have seen.

        It does not wait for a learner thread, which takes the snapshot when its update ends.
        """
        collected, future = self._collect_statistics(self._remotes), Future[Snapshot]()

        def take(policies: list[Any]) -> None:
            if policies:
                policies[0].lock.when_free(lambda: take(policies[1:]))
                return
            try:
                with self._local.policies_locked():
                    self._merge(collected, None)
                    future.set_result(Snapshot(self._local.packed_weights()))
            except Exception as error:
                future.set_exception(error)

        take(list(self._local.policy_map.values()))
        return future

    def send_weights(
        self, snapshot: Snapshot, global_vars: Mapping[str, Any] | None, to: Sequence[Any]
    ) -> None:
        """A worker that has been sent a later snapshot is left with that."""
        self._sent.note(snapshot.weights)
        for worker in to:
            if snapshot.number < self._last_sent.get(worker, 0):
                continue
            self._last_sent[worker] = snapshot.number
            if not is_actor(worker):
                if worker is not self._local:
                    worker.set_weights(snapshot.weights, global_vars)
            elif (link := link_of(worker)).is_up():
                is_near = snapshot.size > link.least_shared_bytes()
                if is_near and (shared := self._weights_buffer.share(snapshot)):
                    call = worker.receive_weights.remote(shared, global_vars)
                    self._weights_buffer.is_read_by(snapshot, call)
                else:
                    is_large = snapshot.size > LARGEST_INLINE_BYTES
                    weights = snapshot.stored if is_large else snapshot.weights
                    worker.receive_weights.remote(weights, global_vars)

    def sync_normalizers(self, worker: Any) -> None:
        """For a worker with weights of its own: exchanges what no gradient moves.

        That is the normalisers' moments, and a model's running statistics and attributes.
        """
        policies = self._local.policy_map
        if any(policy.normalizers.moments or policy.buffers for policy in policies.values()):
            self._merge(self._collect_statistics([worker]), None)
            statistics = {
                name: p.normalizers.get_weights() | (p.buffers.get() if p.buffers else {})
                for name, p in policies.items()
            }
            WorkerFuture(worker, "receive_statistics", statistics)

    def _collect_statistics(self, workers: Sequence[Any]) -> list[Any]:
        for policy in self._local.policy_map.values():
            # Where it learns here, the workers' running statistics do not move.
            moves = policy.buffers is not None and policy.buffers.may_move()
            if policy.normalizers.moments or (moves and not policy.buffers.ever_moved):
                return self._collect(workers, "take_statistics")
        return []

    def _merge(self, collected: Sequence[Any], policies: Collection[str] | None) -> None:
        """A policy that is not being trained stays as it is. What it saw waits until it is."""
        local = self._local
        for seen in collected:
            for name, (moments, buffers) in seen.items():
                with (policy := local.policy_map[name]).lock:
                    policy.normalizers.add_pending(moments)
                    if buffers:
                        policy.buffers.set(buffers)
        for name in local.policies_to_train if policies is None else policies:
            (policy := local.get_policy(name)).finish_learning()
            if policy.normalizers.moments and is_trained(local, name):
                with policy.lock:
                    policy.normalizers.merge(policy.normalizers.take_pending())

    def share_learner_state(self, to: Sequence[Any], source: Any = None) -> None:
        """Gives these the weights and optimizers of `source`, or of the first remote worker."""
        source = self._remotes[0] if source is None else source
        if source in to:
            return
        for states in results_of([source], "foreach_policy", lambda p, _: p.get_state()):
            unseeded = [{**state, "generators": [], "pending_moments": {}} for state in states]
            by_name = dict(zip(self._local.policy_map, unseeded, strict=True))
            call_all(to, "apply", _set_policy_states, by_name)

    def sample(self) -> list[Any]:
        """One fragment from each worker that samples."""
        workers = self.sampling_workers()
        while not any(link_of(worker).is_up() for worker in workers):
            self._links[0].await_comeback()
        fragments = call_all(workers, "sample")
        for worker, fragment in zip(workers, fragments, strict=True):
            if fragment is not LOST:
                link_of(worker).delivered()
        return [fragment for fragment in fragments if fragment is not LOST] or self.sample()

    def take_episodes(self, remote_workers: Sequence[Any] | None = None) -> FinishedEpisodes:
        """The episodes that have ended since the last call, on all workers or on these."""
        chosen = self._all() if remote_workers is None else remote_workers
        each = self._collect(chosen, "take_episodes")
        summaries = [summary for finished in each for summary in finished.latest]
        return FinishedEpisodes(sum(finished.total for finished in each), summaries)

    def _collect(self, workers: Sequence[Any], method: str) -> list[Any]:
        """What the workers have gathered since the last call.

        An actor that is in the middle of a fragment is not waited for, or an asynchronous plan
        would run at its slowest worker's pace. Its answer is part of a later collection.
        """
        busy = [w for w in workers if is_actor(w) and current_metrics().scheduler.is_busy(w)]
        answers = []
        for worker in filter(is_actor, workers):
            earlier = self._awaited.get((worker, method))
            if earlier is not None and (worker not in busy or earlier.is_ready()):
                answers.append(self._awaited.pop((worker, method)).get())
            if worker in busy and (worker, method) not in self._awaited:
                self._awaited[worker, method] = WorkerFuture(worker, method)
        answers += call_all([worker for worker in workers if worker not in busy], method)
        return [answer for answer in answers if answer is not LOST]

    def foreach_worker(self, fn: Callable[[RolloutWorker], T]) -> list[T]:
        """`fn(worker)` on the local worker, then on each remote one."""
        return results_of(self._all(), "apply", fn)

    def foreach_policy(self, fn: Callable[[Any, str], T]) -> list[T]:
        """`fn(policy, policy_id)` for every policy of every worker, in one list."""
        return [x for each in self.foreach_worker(lambda w: w.foreach_policy(fn)) for x in each]

    def foreach_trainable_policy(self, fn: Callable[[Any, str], T]) -> list[T]:
        results = self.foreach_worker(lambda worker: worker.foreach_trainable_policy(fn))
        return [x for each in results for x in each]

    def get_states(self) -> list[dict[str, Any]]:
        """Each worker's. One that is down has the local policies, and will start new episodes."""
        asked = [self._local, *self.healthy_workers()]
        answers = dict(zip(asked, call_all(asked, "apply", lambda w: w.get_state()), strict=True))
        states = [answers.get(worker, LOST) for worker in self._all()]
        policies = {name: for_acting(state) for name, state in states[0]["policies"].items()}
        blank: dict[str, Any] = {
            "policies": policies,
            "sampler": None,
            "generators": None,
            "unfinished": [],
            "env_statistics": None,
            "callbacks": {},
        }
        return [copy.deepcopy(states[0] | blank) if state is LOST else state for state in states]

    def rebuild(self, **arguments: Any) -> None:
        """Makes every worker a new one with these arguments, on the actors that are running."""
        self._awaited.clear()
        self._sent = SentWeights(self._local)
        self._rebuilt_with.update(arguments)  # Ray would restart an actor with its first ones.
        self.foreach_worker(lambda worker: worker.rebuild(**arguments))
        self._sent.note_configs()
        self._settings.update(RemoteConfig.read(self._local.config))
        self.sync_weights()

    def call_each(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        """Calls a method with one argument per worker, the local worker's first."""
        pairs = zip(self._all(), arguments, strict=False)
        return [x for worker, argument in pairs for x in results_of([worker], method, argument)]

    def _all(self) -> list[Any]:
        return self._remotes if self._local is None else [self._local, *self._remotes]

    def stop(self) -> None:
        """Closes every environment, and ends the actors and any learner thread."""
        workers, self._remotes, self._links = self._all(), [], []
        self._weights_buffer = WeightsBuffer()
        actors = [worker for worker in workers if is_actor(worker)]
        if actors and ray_is_running():
            import ray

            try:
                closing = [actor.stop.remote() for actor in actors]
                ray.wait(closing, num_returns=len(closing), timeout=_CLOSING_TIME_S)
            finally:
                for actor in actors:
                    ray.kill(actor)
        call_all([worker for worker in workers if not is_actor(worker)], "stop")


def _reinitialize(
    local: RolloutWorker, arguments: dict[str, Any], actor: Any, restart_count: int
) -> None:
    actor.reinitialize.remote(
        restart_count, arguments or None, local.packed_weights(), local.global_vars
    )


def _set_policy_states(worker: RolloutWorker, states: Mapping[str, Any]) -> None:
    for name, state in states.items():
        worker.get_policy(name).set_state(copy.deepcopy(state))
