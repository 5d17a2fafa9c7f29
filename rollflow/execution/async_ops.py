"""Operators that move weights while sampling and learning overlap."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from rollflow.batches import Batch
from rollflow.core.errors import check_count
from rollflow.execution.common import (
    WORKER_UPDATE_TIMER,
    actor_and_item,
    check_sample_batch_type,
    get_global_vars,
    get_shared_metrics,
)
from rollflow.execution.elastic_averaging import EASGDUpdateLearnerWeights
from rollflow.execution.local_training import LocalTrainOneStep
from rollflow.execution.protocols import Learning, Workers
from rollflow.execution.significant_updates import ASPUpdateLearnerWeights

NUM_WEIGHT_BROADCASTS = "num_weight_broadcasts"
NUM_WEIGHT_SYNCS = "num_weight_syncs"


class _SendsSnapshots:
    """Takes `(actor, batch)` and passes it on. An actor is sent each snapshot at most once."""

    def __init__(self, learner_thread: Learning, workers: Workers) -> None:
        self.learner_thread = learner_thread
        self.workers = workers
        self._snapshot: Any = None
        self._have_it: list[Any] = []

    def _take_snapshot(self) -> None:
        # Cleared first, or an update that ends just after the snapshot would be forgotten.
        self.learner_thread.weights_updated = False
        self._snapshot, self._have_it = self.workers.snapshot_weights(), []

    def _send(self, actor: Any) -> None:
        if actor not in self._have_it:
            self.workers.send_weights(self._snapshot, get_global_vars(), [actor])
            self._have_it.append(actor)

    def _batch_from(self, item: tuple[Any, Batch]) -> tuple[Any, Batch]:
        actor, batch = actor_and_item(self, item, "batch")
        check_sample_batch_type(batch)
        self.workers.local_worker().set_global_vars(get_global_vars())
        return actor, batch


class BroadcastUpdateLearnerWeights(_SendsSnapshots):
    """Takes a snapshot once `broadcast_interval` batches have passed and the learner has moved.

    Each actor gets the latest snapshot when its next batch arrives.
    """

    def __init__(self, learner_thread: Learning, workers: Workers, broadcast_interval: int) -> None:
        super().__init__(learner_thread, workers)
        self.broadcast_interval = check_count("broadcast_interval", broadcast_interval)
        self._batches = 0

    def __call__(self, item: tuple[Any, Batch]) -> tuple[Any, Batch]:
        (actor, _), metrics = self._batch_from(item), get_shared_metrics()
        self._batches += 1
        with metrics.timers[WORKER_UPDATE_TIMER]:
            if self._batches >= self.broadcast_interval and self.learner_thread.weights_updated:
                self._take_snapshot()
                self._batches = 0
                metrics.counters[NUM_WEIGHT_BROADCASTS] += 1
            if self._snapshot is not None:
                self._send(actor)
        return item

    def get_state(self) -> dict[str, Any]:
        return {"batches": self._batches}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._batches, self._snapshot = state["batches"], None


class UpdateWorkerWeights(_SendsSnapshots):
    """Brings an actor up to date each time it has sampled `max_weight_sync_delay` steps."""

    def __init__(
        self, learner_thread: Learning, workers: Workers, max_weight_sync_delay: int
    ) -> None:
        super().__init__(learner_thread, workers)
        self.max_weight_sync_delay = check_count("max_weight_sync_delay", max_weight_sync_delay, 0)
        self._steps: Counter[Any] = Counter()

    def __call__(self, item: tuple[Any, Batch]) -> tuple[Any, Batch]:
        (actor, batch), metrics = self._batch_from(item), get_shared_metrics()
        self._steps[actor] += batch.count
        if self._steps[actor] >= self.max_weight_sync_delay:
            with metrics.timers[WORKER_UPDATE_TIMER]:
                if self._snapshot is None or self.learner_thread.weights_updated:
                    self._take_snapshot()
                self._send(actor)
            self._steps[actor] = 0
            metrics.counters[NUM_WEIGHT_SYNCS] += 1
        return item

    def get_state(self) -> dict[str, Any]:
        return {"steps": [self._steps[worker] for worker in self.workers.sampling_workers()]}

    def set_state(self, state: Mapping[str, Any]) -> None:
        pairs = zip(self.workers.sampling_workers(), state["steps"], strict=False)
        self._steps, self._snapshot = Counter(dict(pairs)), None


__all__ = [
    "ASPUpdateLearnerWeights",
    "BroadcastUpdateLearnerWeights",
    "EASGDUpdateLearnerWeights",
    "LocalTrainOneStep",
    "UpdateWorkerWeights",
]
