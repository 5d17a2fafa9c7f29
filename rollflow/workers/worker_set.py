"""A local worker and any number of remote ones. Only here does it matter which is which."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from rollflow.core.ray_runtime import is_actor, ray_is_running
from rollflow.dataflow.metrics import RUNNING, MetricsContext, current_metrics, metrics_context
from rollflow.workers.actors import worker_actor_class
from rollflow.workers.episodes import FinishedEpisodes
from rollflow.workers.rollout_worker import RolloutWorker

T = TypeVar("T")

_CLOSING_TIME_S = 5.0


class WorkerSet:
    """The local worker learns. The remote ones sample; without any, the local one does.

    A "remote" worker that is a plain object is called in this process, which suits tests.
    """

    def __init__(self, local_worker: Any, remote_workers: Sequence[Any] | None = None) -> None:
        self._local = local_worker
        self._remotes = list(remote_workers or ())
        self._awaited: dict[tuple[Any, str], Any] = {}
        self.metrics = MetricsContext()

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
            try:
                config = workers._local.get_policy().config
                gpus_each = 0 if config["_fake_gpus"] else config["num_gpus_per_worker"]
                actor_class = worker_actor_class(num_workers, num_cpus_per_worker, gpus_each)
                for index in range(1, num_workers + 1):
                    workers._remotes.append(actor_class.remote(**arguments, worker_index=index))
                workers.sync_weights()
                _call(workers._remotes, "foreach_env", id)  # Faults in making them surface now.
            except BaseException:
                workers.stop()
                raise
        return workers

    def local_worker(self) -> RolloutWorker:
        return self._local

    def remote_workers(self) -> list[Any]:
        return list(self._remotes)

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
        First, what those workers' normalisers have seen is merged into the local ones.
        """
        local = self._local
        targets = [w for w in (self._remotes if to is None else to) if w is not local]
        if global_vars is not None:
            local.set_global_vars(global_vars)
        if any(policy.normalizers.moments for policy in local.policy_map.values()):
            for seen in self._collect([local, *targets], "take_moments"):
                for policy_id, moments in seen.items():
                    local.policy_map[policy_id].normalizers.merge(moments)
        if not targets:
            return
        weights = shared = local.packed_weights(policies)
        if sum(map(is_actor, targets)) > 1 and _size(weights) > _LARGEST_INLINE_BYTES:
            import ray

            shared = ray.put(weights)
        for worker in targets:
            if is_actor(worker):
                worker.receive_weights.remote(shared, global_vars)
            else:
                worker.set_weights(weights, global_vars)

    def share_learner_state(self, to: Sequence[Any]) -> None:
        """Gives these the first remote worker's optimizers, since in some plans workers learn."""
        if self._remotes[0] not in to:
            [states] = _call(self._remotes[:1], "foreach_policy", lambda p, _: p.get_state())
            unseeded = [{**state, "generators": [], "pending_moments": {}} for state in states]
            by_name = dict(zip(self._local.policy_map, unseeded, strict=True))
            _call(to, "foreach_policy", lambda p, name: p.set_state(copy.deepcopy(by_name[name])))

    def sample(self) -> list[Any]:
        """One fragment from each worker that samples."""
        return _call(self.sampling_workers(), "sample")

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
        busy = [w for w in workers if is_actor(w) and current_metrics().is_busy(w)]
        answers = []
        for worker in filter(is_actor, workers):
            import ray

            ref = self._awaited.get((worker, method))
            if ref is not None and (worker not in busy or ray.wait([ref], timeout=0)[0]):
                answers.append(ray.get(self._awaited.pop((worker, method))))
            if worker in busy and (worker, method) not in self._awaited:
                self._awaited[worker, method] = getattr(worker, method).remote()
        return answers + _call([worker for worker in workers if worker not in busy], method)

    def foreach_worker(self, fn: Callable[[RolloutWorker], T]) -> list[T]:
        """`fn(worker)` on the local worker, then on each remote one."""
        return _call(self._all(), "apply", fn)

    def foreach_policy(self, fn: Callable[[Any, str], T]) -> list[T]:
        """`fn(policy, policy_id)` for every policy of every worker, in one list."""
        return [x for results in _call(self._all(), "foreach_policy", fn) for x in results]

    def foreach_trainable_policy(self, fn: Callable[[Any, str], T]) -> list[T]:
        return [
            x for results in _call(self._all(), "foreach_trainable_policy", fn) for x in results
        ]

    def rebuild(self, **arguments: Any) -> None:
        """Makes every worker a new one with these arguments, on the actors that are running."""
        self._awaited.clear()
        self.foreach_worker(lambda worker: worker.rebuild(**arguments))
        self.sync_weights()

    def call_each(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        """Calls a method with one argument per worker, the local worker's first."""
        pairs = zip(self._all(), arguments, strict=False)
        return [_call([worker], method, argument)[0] for worker, argument in pairs]

    def _all(self) -> list[Any]:
        return self._remotes if self._local is None else [self._local, *self._remotes]

    def stop(self) -> None:
        """Closes every environment, and ends the actors."""
        workers, self._remotes = self._all(), []
        actors = [worker for worker in workers if is_actor(worker)]
        if actors and ray_is_running():
            import ray

            try:
                closing = [actor.stop.remote() for actor in actors]
                ray.wait(closing, num_returns=len(closing), timeout=_CLOSING_TIME_S)
            finally:
                for actor in actors:
                    ray.kill(actor)
        _call([worker for worker in workers if not is_actor(worker)], "stop")


# Up to here Ray sends an argument within the call, which is quicker than its object store.
_LARGEST_INLINE_BYTES = 100_000


def _size(weights: Mapping[str, Any]) -> int:
    return sum(packed.buffer.nbytes for packed in weights.values())


def _call(workers: Sequence[Any], method: str, *arguments: Any) -> list[Any]:
    """Calls a method on each worker, the actors all at once, and returns the results in order."""
    refs = {i: getattr(w, method).remote(*arguments) for i, w in enumerate(workers) if is_actor(w)}
    results = {i: getattr(w, method)(*arguments) for i, w in enumerate(workers) if i not in refs}
    if refs:
        import ray

        results.update(zip(refs, ray.get(list(refs.values())), strict=True))
    return [results[index] for index in range(len(workers))]
