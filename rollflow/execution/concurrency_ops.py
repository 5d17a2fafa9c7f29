"""Operators that run several branches in one plan, and pass items between threads."""

import queue as queues
from collections.abc import Callable, Collection, Sequence
from typing import Any

from rollflow.core.errors import ConfigError, check_choice, describe
from rollflow.dataflow import LocalIterator, NotReady
from rollflow.dataflow.waiting import QueueWait

# A thread that dies tells nobody, so `check` is asked again this often while the queue is empty.
_CHECK_INTERVAL_S = 0.5


def Concurrently(
    ops: Sequence[LocalIterator[Any]],
    *,
    mode: str = "round_robin",
    output_indexes: Collection[int] | None = None,
    round_robin_weights: Sequence[int | str] | None = None,
) -> LocalIterator[Any]:
    """Runs the branches by turns, and gives the items of those in `output_indexes` (all).

    In `round_robin`, a branch's weight is the number of items in its turn, where all that are
    made from one item of its source count as one. `"*"` drains it until it is not ready. A branch
    that is not ready loses its turn, unless it awaits a synchronous round of actor calls. `async`
    takes whichever branches are ready, in turn.
    """
    check_choice("Concurrently's mode", mode, ("round_robin", "async"))
    if not isinstance(ops, list | tuple) or not ops:
        raise ConfigError(f"Concurrently needs a list of branches, not {describe(ops)}.")
    if not isinstance(ops[0], LocalIterator):
        raise TypeError(f"Concurrently joins LocalIterators, not {describe(ops[0])}.")
    joined = ops[0].union(
        *ops[1:],
        deterministic=mode == "round_robin",
        round_robin_weights=round_robin_weights,
        output_indexes=output_indexes,
    )
    return joined.named(f"Concurrently({mode})")


class Enqueue:
    """Puts each item on a queue and passes it on. While the queue is full, the branch waits."""

    def __init__(self, queue: queues.Queue) -> None:
        self.queue = _checked(queue)

    def __call__(self, item: Any) -> Any:
        try:
            self.queue.put_nowait(item)
        except queues.Full:
            return NotReady(
                QueueWait("room in its queue", self.queue, lambda: not self.queue.full())
            )
        return item


def Dequeue(queue: queues.Queue, check: Callable[[], bool] | None = None) -> LocalIterator[Any]:
    """Returns a stream of the items put on a queue. It raises when empty if `check()` is false."""
    return LocalIterator(_QueueReader(_checked(queue), check), name="Dequeue")


class _QueueReader:
    def __init__(self, queue: queues.Queue, check: Callable[[], bool] | None) -> None:
        self._queue = queue
        self._check = check

    @property
    def resumable(self) -> bool:
        return self._queue.empty() or getattr(self._queue, "is_saved", False)

    def __iter__(self) -> "_QueueReader":
        return self

    def __next__(self) -> Any:
        # Asked first, so that what a thread put just before it ended is not lost.
        healthy = self._check is None or self._check()
        try:
            return self._queue.get_nowait()
        except queues.Empty:
            if not healthy:
                raise RuntimeError(
                    "Dequeue's check() is false, so nothing more will come. "
                    "The thread that fills the queue has failed, or was never started."
                ) from None
        queue, recheck_s = self._queue, _CHECK_INTERVAL_S if self._check else None
        return NotReady(
            QueueWait("an item in its queue", queue, lambda: not queue.empty(), recheck_s)
        )


def _checked(queue: Any) -> queues.Queue:
    if not isinstance(queue, queues.Queue):
        raise TypeError(f"Wanted a queue.Queue, but got {describe(queue)}.")
    return queue
