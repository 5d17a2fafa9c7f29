"""Elastic averaging (Zhang et al. 2015), with the local worker as the centre."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from rollflow.core.errors import ConfigError, check_count
from rollflow.execution.common import (
    NUM_WEIGHT_BROADCASTS,
    WORKER_UPDATE_TIMER,
    Info,
    actor_and_item,
    get_shared_metrics,
)
from rollflow.execution.local_training import MergesLocalWork
from rollflow.execution.replicas import ExchangedWeights
from rollflow.workers import WorkerSet
from rollflow.workers.calls import PendingCalls, WorkerFuture


class EASGDUpdateLearnerWeights(MergesLocalWork):
    """Averages workers' weights elastically with the local ones, which are the centre.

    Takes `(actor, (info, steps_sampled, steps_trained))` and returns `info`. After every
    `broadcast_interval` of a worker's updates, it and the centre move towards each other by
    `moving_rate / num_workers` of their difference. The worker moves first, and reports by how
    much. The centre moves when that report has come, so nobody waits and their sum is kept.
    """

    def __init__(
        self,
        workers: WorkerSet,
        moving_rate: float = 0.9,
        num_workers: int | None = None,
        broadcast_interval: int = 20,
        *,
        policies: Collection[str] | None = None,
    ) -> None:
        super().__init__(workers, policies)
        count = len(workers.remote_workers()) if num_workers is None else num_workers
        if not (isinstance(moving_rate, int | float | np.number) and 0 < moving_rate <= 1):
            raise ConfigError(f"moving_rate must be above 0 and at most 1, not {moving_rate!r}.")
        self.alpha = float(moving_rate) / check_count("num_workers", count)
        self.broadcast_interval = check_count("broadcast_interval", broadcast_interval)
        self._centre = {name: ExchangedWeights(policy) for name, policy in self.chosen().items()}
        self._updates: Counter[int] = Counter()
        self._moves = PendingCalls()
        workers.local_worker().on_settle(self.settle)

    def __call__(self, item: tuple[Any, tuple[Info, int, int]]) -> Info:
        actor, (info, sampled, trained) = actor_and_item(self, item, "(info, sampled, trained)", 3)
        self._record(actor, info, sampled, trained)
        number, metrics = self._number_of(actor), get_shared_metrics()
        self._updates[number] += 1
        self._move_centre(wait=False)
        if self._updates[number] >= self.broadcast_interval and actor not in self._moves:
            with metrics.timers[WORKER_UPDATE_TIMER]:
                centre = {name: weights.get() for name, weights in self._centre.items()}
                self._moves[actor] = WorkerFuture(actor, "apply", _move_towards, centre, self.alpha)
                self.workers.sync_normalizers(actor)
            self._updates[number] = 0
            metrics.counters[NUM_WEIGHT_BROADCASTS] += 1
            self._move_centre(wait=False)
        return info

    def settle(self) -> None:
        """Waits for the exchanges under way, so that the centre has taken every move."""
        self._move_centre(wait=True)

    def _move_centre(self, wait: bool) -> None:
        for moves in self._moves.collect(list(self._moves), wait):
            for name, move in moves.items():
                self._centre[name].add(move)

    def get_state(self) -> dict[str, Any]:
        """Returns each worker's updates since its last exchange, once all have ended."""
        self.settle()
        return {"updates": sorted(map(list, self._updates.items()))}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restores what `get_state` returned."""
        self._updates, self._moves = Counter(dict(state["updates"])), PendingCalls()


def _move_towards(
    worker: Any, centre: Mapping[str, np.ndarray], alpha: float
) -> dict[str, np.ndarray]:
    """Moves a worker's weights towards the centre, and returns what the centre is to add."""
    moves = {}
    for name, target in centre.items():
        weights = ExchangedWeights(worker.get_policy(name))
        moves[name] = alpha * (weights.get() - target)
        weights.add(-moves[name])
    return moves
