"""The driver's side of approximate synchronous parallel training (Hsieh et al. 2017)."""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from rollflow.core.errors import check_count, describe
from rollflow.dataflow.links import link_of
from rollflow.execution.common import (
    WORKER_UPDATE_TIMER,
    Info,
    actor_and_item,
    get_shared_metrics,
)
from rollflow.execution.local_training import MergesLocalWork
from rollflow.execution.replicas import ExchangedWeights, Updates, replica_of
from rollflow.workers import WorkerSet
from rollflow.workers.calls import tell

_UPDATES_BETWEEN_MERGES = 20


class ASPUpdateLearnerWeights(MergesLocalWork):
    """Adds a worker's significant updates to the local weights, and sends them to the others.

    Takes `(actor, (updates, info, steps_sampled, steps_trained))` and returns `info`. A worker
    that is `max_staleness` updates ahead of the slowest is held, and what it sent still counts.
    """

    def __init__(
        self,
        workers: WorkerSet,
        *,
        max_staleness: int = 50,
        policies: Collection[str] | None = None,
    ) -> None:
        super().__init__(workers, policies)
        self.max_staleness = check_count("max_staleness", max_staleness)
        self._weights = {name: ExchangedWeights(policy) for name, policy in self.chosen().items()}
        # In double precision, so that thousands of small additions lose nothing.
        self._totals = {name: w.get().astype(np.float64) for name, w in self._weights.items()}
        self._clocks: Counter[Any] = Counter()
        self._restart_counts = {a: link_of(a).restart_count for a in workers.remote_workers()}
        self._bases = dict.fromkeys(self._restart_counts, 0)
        self._new_bases = itertools.count(1)

    def __call__(self, item: tuple[Any, tuple[Updates, Info, int, int]]) -> Info:
        actor, done = actor_and_item(self, item, "(updates, info, sampled, trained)")
        if not (isinstance(done, tuple) and len(done) == 4 and isinstance(done[0], Updates)):
            raise TypeError(
                f"Wanted (updates, info, sampled, trained), not {describe(done)}. "
                "Give LocalTrainOneStep a significance_threshold."
            )
        updates, info, *steps = done
        self._record(actor, info, *steps)
        healthy = self.workers.healthy_workers()
        with get_shared_metrics().timers[WORKER_UPDATE_TIMER]:
            self._follow_changes(healthy)
            # Otherwise it was rebased meanwhile, which has made these changes unsent again.
            if updates.basis == self._bases[actor]:
                self._spread(updates, [other for other in healthy if other != actor])
            self._clocks[actor] += 1
            if self._clocks[actor] % _UPDATES_BETWEEN_MERGES == 0:
                self.workers.sync_normalizers(actor)
        self._count_bytes(updates)
        self._hold_those_ahead(healthy)
        return info

    def _follow_changes(self, healthy: list[Any]) -> None:
        """Rebases the replicas after weights were set from outside, or a worker was restarted."""
        rounded = {name: total.astype(np.float32) for name, total in self._totals.items()}
        if any((weights.get() != rounded[name]).any() for name, weights in self._weights.items()):
            self._start_over(with_weights=True)
        for actor in healthy:
            if self._restart_counts[actor] != link_of(actor).restart_count:
                self._restart_counts[actor] = link_of(actor).restart_count
                self._clocks[actor] = max(self._clocks[other] for other in healthy)
                self._rebase(actor, with_weights=True)

    def _start_over(self, with_weights: bool) -> None:
        self._totals = {name: w.get().astype(np.float64) for name, w in self._weights.items()}
        for actor in self.workers.remote_workers():
            self._rebase(actor, with_weights)

    def _rebase(self, actor: Any, with_weights: bool) -> None:
        self._bases[actor] = next(self._new_bases)
        tell([actor], "apply", _rebase, self._bases[actor], dict(self._totals), with_weights)

    def _spread(self, updates: Updates, others: list[Any]) -> None:
        if not any(update.entries for update in updates.values()):
            return
        for name, update in updates.items():
            self._totals[name] = self._totals[name] + update.dense(self._weights[name].layout)
            self._weights[name].set(self._totals[name].astype(np.float32))
        tell(others, "apply", _receive, updates)

    def _count_bytes(self, updates: Updates) -> None:
        counters = get_shared_metrics().counters
        for name, update in updates.items():
            counters["significant_weight_updates"] += update.entries
            counters["num_bytes_sent"] += update.nbytes
            counters["num_bytes_if_dense"] += 4 * self._weights[name].layout.size

    def _hold_those_ahead(self, healthy: list[Any]) -> None:
        metrics, slowest = get_shared_metrics(), min((self._clocks[a] for a in healthy), default=0)
        for actor in self.workers.remote_workers():
            if actor in healthy and self._clocks[actor] - slowest >= self.max_staleness:
                metrics.hold(actor)
            else:
                metrics.release(actor)

    def get_state(self) -> dict[str, Any]:
        """Returns each worker's number of updates."""
        return {"clocks": [self._clocks[actor] for actor in self.workers.remote_workers()]}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restores the clocks. Updates that were in flight count as unsent, and are sent again."""
        clocks = itertools.chain(state["clocks"], itertools.repeat(max(state["clocks"])))
        self._clocks = Counter(dict(zip(self.workers.remote_workers(), clocks, strict=False)))
        self._start_over(with_weights=False)


def _receive(worker: Any, updates: Updates) -> None:
    replica_of(worker).receive(updates)


def _rebase(worker: Any, basis: int, totals: Mapping[str, np.ndarray], with_weights: bool) -> None:
    replica = replica_of(worker)
    replica.rebase(basis, totals)
    if with_weights:
        for name, total in totals.items():
            replica.weights[name].set(total.astype(np.float32))
