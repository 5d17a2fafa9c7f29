"""Elastic averaging (Zhang et al. 2015), with the local worker as the centre."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from rollflow.core.errors import ConfigError, check_count
from rollflow.dataflow.answer_order import current_order
from rollflow.dataflow.waiting import LOST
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
from rollflow.workers.calls import WorkerFuture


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
        self._moves: dict[int, WorkerFuture] = {}
        """The exchanges under way, by the worker's number."""
        self._restored_moves: list[Any] = []
        workers.local_worker().on_settle(self.settle)

    def __call__(self, item: tuple[Any, tuple[Info, int, int]]) -> Info:
        actor, (info, sampled, trained) = actor_and_item(self, item, "(info, sampled, trained)", 3)
        self._record(actor, info, sampled, trained)
        number, metrics = self._number_of(actor), get_shared_metrics()
        self._updates[number] += 1
        self._take_finished_moves()
        if self._updates[number] >= self.broadcast_interval and number not in self._moves:
            with metrics.timers[WORKER_UPDATE_TIMER]:
                centre = {name: weights.get() for name, weights in self._centre.items()}
                move = WorkerFuture(actor, "apply", _move_towards, centre, self.alpha)
                self._moves[number] = move
                self.workers.sync_normalizers(actor)
            self._updates[number] = 0
            metrics.counters[NUM_WEIGHT_BROADCASTS] += 1
            self._take_finished_moves()
        return info

    def settle(self) -> None:
        """Waits for the exchanges under way, so that the centre has taken every move."""
        self._take_restored_moves()
        for number in list(self._moves):
            self._move_centre(self._moves.pop(number).get())

    def _take_finished_moves(self) -> None:
        def finished() -> list[int]:
            return [number for number, move in self._moves.items() if move.is_ready()]

        self._take_restored_moves()
        if self._moves:
            for number in current_order().ask("moves", finished, self._moves):
                self._move_centre(self._moves.pop(number).get())

    def _take_restored_moves(self) -> None:
        while self._restored_moves:
            self._move_centre(self._restored_moves.pop(0))

    def _move_centre(self, moves: Any) -> None:
        for name, move in () if moves is LOST else moves.items():
            self._centre[name].add(move)

    def get_state(self) -> dict[str, Any]:
        """Returns each worker's updates since its last exchange, and the moves yet to be taken.

        It leaves the centre as it is, so that a save does not change a run.
        """
        moves = [move for future in self._moves.values() if (move := future.get()) is not LOST]
        updates = sorted(map(list, self._updates.items()))
        return {"updates": updates, "moves": self._restored_moves + moves}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restores what `get_state` returned."""
        self._updates, self._moves = Counter(dict(state["updates"])), {}
        self._restored_moves = list(state.get("moves", ()))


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
