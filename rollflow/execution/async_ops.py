"""Operators that move weights while sampling and learning overlap."""

from collections import Counter
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from rollflow.batches import Batch
from rollflow.batches.sample_batch import check_sample_batch_type
from rollflow.core.errors import check_count
from rollflow.dataflow.links import link_of
from rollflow.execution.common import (
    NUM_WEIGHT_BROADCASTS,
    WORKER_UPDATE_TIMER,
    actor_and_item,
    get_global_vars,
    get_shared_metrics,
)
from rollflow.execution.elastic_averaging import EASGDUpdateLearnerWeights
from rollflow.execution.local_training import LocalTrainOneStep
from rollflow.execution.significant_updates import ASPUpdateLearnerWeights
from rollflow.workers import WorkerSet

NUM_WEIGHT_SYNCS = "num_weight_syncs"
_MOST_TURNS_MISSED = 4


class _SendsSnapshots:
    """The base of operators that send a learner thread's weights without waiting for it."""

    def __init__(self, learner_thread: Any, workers: WorkerSet) -> None:
        self.learner_thread = learner_thread
        self.workers = workers
        self._snapshot: Any = None
        self._requested: Future[Any] | None = None
        self._updates_seen = 0

    def _has_learned(self) -> bool:
        """Also counts updates, since another operator may have cleared the learner's flag."""
        updates = getattr(self.learner_thread, "num_updates", 0)
        return self.learner_thread.weights_updated or updates != self._updates_seen

    def _request_snapshot(self) -> None:
        # Cleared first, or an update that ends just after the snapshot would be forgotten.
        self.learner_thread.weights_updated = False
        self._updates_seen = getattr(self.learner_thread, "num_updates", 0)
        self._requested = self.workers.request_snapshot()

    def _latest_snapshot(self) -> Any:
        if self._requested is not None and self._requested.done():
            future, self._requested = self._requested, None
            self._snapshot = future.result()
        return self._snapshot

    def _batch_from(self, item: tuple[Any, Batch]) -> tuple[Any, Batch]:
        actor, batch = actor_and_item(self, item, "batch")
        check_sample_batch_type(batch)
        self.workers.local_worker().set_global_vars(get_global_vars())
        return actor, batch


class BroadcastUpdateLearnerWeights(_SendsSnapshots):
    """Sends each actor the latest snapshot of the weights, and passes `(actor, batch)` on.

    It takes a snapshot once `broadcast_interval` batches have passed and the learner has updated.
    """

    def __init__(self, learner_thread: Any, workers: WorkerSet, broadcast_interval: int) -> None:
        super().__init__(learner_thread, workers)
        self.broadcast_interval = check_count("broadcast_interval", broadcast_interval)
        self._batches = 0
        self._sent: dict[Any, Any] = {}
        self._turn = 0
        self._last_turn: Counter[Any] = Counter()

    def __call__(self, item: tuple[Any, Batch]) -> tuple[Any, Batch]:
        (actor, _), metrics = self._batch_from(item), get_shared_metrics()
        self._batches += 1
        with metrics.timers[WORKER_UPDATE_TIMER]:
            self._latest_snapshot()
            is_due = self._batches >= self.broadcast_interval and self._requested is None
            if is_due and self._has_learned():
                self._request_snapshot()
                self._batches = 0
                metrics.counters[NUM_WEIGHT_BROADCASTS] += 1
            if (snapshot := self._latest_snapshot()) is not None:
                behind = [w for w in self._targets(actor) if self._sent.get(w) != snapshot.number]
                if behind:
                    self.workers.send_weights(snapshot, behind, get_global_vars())
                    self._sent |= dict.fromkeys(behind, snapshot.number)
        return item

    def _targets(self, actor: Any) -> list[Any]:
        """Returns `actor` or its workers, and any that has had no weights for several turns.

        After `ConcatBatches`, this operator sees only the actor that completed each batch.
        """
        self._turn += 1
        actors, reached = self.workers.remote_workers(), link_of(actor).recipients(actor)
        oldest = self._turn - _MOST_TURNS_MISSED * len(actors)
        targets = [*reached, *(other for other in actors if self._last_turn[other] < oldest)]
        for target in targets:
            self._last_turn[target] = self._turn
        return targets

    def get_state(self) -> dict[str, Any]:
        """Returns the number of batches since the last snapshot."""
        return {"batches": self._batches}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restores what `get_state` returned."""
        self._batches, self._snapshot, self._requested = state["batches"], None, None


class UpdateWorkerWeights(_SendsSnapshots):
    """Sends an actor weights per `max_weight_sync_delay` steps, and passes `(actor, batch)` on."""

    def __init__(self, learner_thread: Any, workers: WorkerSet, max_weight_sync_delay: int) -> None:
        super().__init__(learner_thread, workers)
        self.max_weight_sync_delay = check_count("max_weight_sync_delay", max_weight_sync_delay, 0)
        self._steps: Counter[Any] = Counter()

    def __call__(self, item: tuple[Any, Batch]) -> tuple[Any, Batch]:
        (actor, batch), metrics = self._batch_from(item), get_shared_metrics()
        self._steps[actor] += batch.count
        if self._steps[actor] >= self.max_weight_sync_delay:
            with metrics.timers[WORKER_UPDATE_TIMER]:
                is_stale = self._latest_snapshot() is None or self._has_learned()
                if is_stale and self._requested is None:
                    self._request_snapshot()
                if (snapshot := self._latest_snapshot()) is not None:
                    self.workers.send_weights(snapshot, [actor], get_global_vars())
                    self._steps[actor] = 0
                    metrics.counters[NUM_WEIGHT_SYNCS] += 1
        return item

    def get_state(self) -> dict[str, Any]:
        """Returns each worker's steps since it was last sent weights."""
        return {"steps": [self._steps[worker] for worker in self.workers.sampling_workers()]}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restores what `get_state` returned."""
        pairs = zip(self.workers.sampling_workers(), state["steps"], strict=False)
        self._steps, self._snapshot, self._requested = Counter(dict(pairs)), None, None


__all__ = [
    "ASPUpdateLearnerWeights",
    "BroadcastUpdateLearnerWeights",
    "EASGDUpdateLearnerWeights",
    "LocalTrainOneStep",
    "UpdateWorkerWeights",
]
