"""How a stage says what it awaits, and how the outermost pull sleeps until that happens."""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import cached_property, partial
from queue import Queue
from typing import TYPE_CHECKING, Any

from rollflow.core.notices import logger

if TYPE_CHECKING:
    from rollflow.dataflow.stage import Stage

STALL_NOTICE_AFTER_S = 60.0
_FIRST_RETRY_S = 1e-5
_LONGEST_RETRY_S = 0.02

SECONDS_BETWEEN_TIMEOUT_CHECKS = 0.5


class PlanStalledError(RuntimeError):
    """Every branch of a plan awaits another, so no item can ever come."""


class Signal:
    """What a stage returns in place of an item."""


END = Signal()
LOST = Signal()
"""Replaces an item whose actor failed. It never leaves the stage that gathers."""
NOT_YET = Signal()
"""The answer of an actor that has no item yet, and is to be asked again."""


class Wait:
    """What a stage is waiting for. In this base class, only another branch can end the wait."""

    from_outside = False
    recheck_s = float("inf")

    def __init__(self, what: str, is_over: Callable[[], bool] = lambda: False) -> None:
        self.what = what
        self.is_over = is_over
        self.stage: Stage | None = None

    def __str__(self) -> str:
        return f"{self.stage} awaits {self.what}"

    @contextlib.contextmanager
    def waking(self, wake: Callable[[], None]) -> Iterator[None]:
        """Has `wake` called when the wait may be over."""
        yield


class UnexplainedWait(Wait):
    """The wait of a bare `NotReady()`. It is polled, with exponential backoff."""

    from_outside = True


class QueueWait(Wait):
    """A wait that a put or a get on `queue` may end."""

    from_outside = True

    def __init__(
        self, what: str, queue: Queue, is_over: Callable[[], bool], recheck_s: float | None = None
    ) -> None:
        super().__init__(what, is_over)
        self._queue = queue
        self.recheck_s = recheck_s or self.recheck_s

    @contextlib.contextmanager
    def waking(self, wake: Callable[[], None]) -> Iterator[None]:
        with self._queue.mutex:
            watchers = _watchers_of(self._queue)
            watchers.append(wake)
        try:
            yield
        finally:
            with self._queue.mutex:
                watchers.remove(wake)


def _watchers_of(queue: Any) -> list[Callable[[], None]]:
    """Returns the queue's list of functions to call on every put and get, adding it if need be."""
    # A thread cannot sleep on the conditions of two queues at once.
    if not hasattr(queue, "rollflow_watchers"):
        watchers = queue.rollflow_watchers = []

        def relaying(notify: Callable[[int], None]) -> Callable[[int], None]:
            def notify_watchers_too(n: int = 1) -> None:
                notify(n)
                for wake in watchers:
                    wake()

            return notify_watchers_too

        for condition in (queue.not_empty, queue.not_full):
            condition.notify = relaying(condition.notify)
    return queue.rollflow_watchers


class ActorCall:
    """A Ray call in flight."""

    def __init__(self, ref: Any, restart_count: int = 0, lease: Any = None) -> None:
        self.ref = ref
        self.restart_count = restart_count
        self.lease = lease
        self.asked_at = time.monotonic()
        self.is_done = False
        """Whether it is known to have ended. That spares asking Ray."""
        self.wake: Callable[[], None] = lambda: None

    @cached_property
    def future(self) -> Future:
        future = self.ref.future()
        # Weakly, or the future and this call would keep each other and the result alive.
        future.add_done_callback(partial(_wake, weakref.ref(self)))
        return future


def _wake(reference: Callable[[], ActorCall | None], _: Future) -> None:
    if (call := reference()) is not None:
        call.is_done = True
        call.wake()


def finished_refs(refs: list[Any]) -> list[Any]:
    """Returns those of Ray's object refs whose calls have ended, without blocking."""
    if not refs:
        return []
    import ray

    return ray.wait(refs, num_returns=len(refs), timeout=0)[0]


def finished_calls(calls: Mapping[int, ActorCall]) -> list[int]:
    """Returns the numbers of the calls that are known to have ended. If none is, it asks Ray."""
    if known := [number for number, call in calls.items() if call.is_done]:
        return known
    done = set(finished_refs([call.ref for call in calls.values()]))
    return [number for number, call in calls.items() if call.ref in done]


class ActorWait(Wait):
    """A wait that ends with any of `calls`, or after `recheck_s`."""

    from_outside = True

    def __init__(self, what: str, calls: Sequence[ActorCall], recheck_s: float) -> None:
        super().__init__(what)
        self.recheck_s = recheck_s
        self.calls = calls

    @contextlib.contextmanager
    def waking(self, wake: Callable[[], None]) -> Iterator[None]:
        for call in self.calls:
            call.wake = wake
            if call.future.done():
                wake()
        yield


class NotReady(Signal):
    """Yielded by a source, or returned by a `for_each` function, that has nothing yet.

    `keeps_turn` marks a synchronous round: a round-robin union waits for it rather than moving
    on, because the order of a synchronous plan's steps must not depend on timing.
    """

    def __init__(self, *waits: Wait, keeps_turn: bool = False) -> None:
        self.waits = waits or (UnexplainedWait("its source, which is not ready"),)
        self.keeps_turn = keeps_turn


class Sleeper:
    """Blocks the outermost pull while no stage has an item, and reports a long wait."""

    def __init__(self) -> None:
        self._since = time.perf_counter()
        self._notice_after_s = STALL_NOTICE_AFTER_S
        self._retry_s = _FIRST_RETRY_S

    def sleep(self, waits: Sequence[Wait]) -> None:
        """Blocks until one of `waits` may be over. Raises if none ever can be."""
        if any(wait.is_over() for wait in waits):
            return
        outside = [wait for wait in waits if wait.from_outside]
        if not outside:
            raise PlanStalledError(f"The plan cannot go on:{_listed(waits)}")
        started = time.perf_counter()
        if started - self._since >= self._notice_after_s:
            logger.warning("No item for %.0f s:%s", started - self._since, _listed(waits))
            self._notice_after_s *= 2
        timeout = min(self._since + self._notice_after_s - started, *(w.recheck_s for w in outside))
        if any(isinstance(wait, UnexplainedWait) for wait in outside):
            timeout = min(timeout, self._retry_s)
            self._retry_s = min(2 * self._retry_s, _LONGEST_RETRY_S)
        _block(outside, max(timeout, 0))
        for stage in {wait.stage for wait in outside}:
            if stage is not None:
                stage.waiting_s += time.perf_counter() - started


def _block(waits: Sequence[Wait], timeout: float) -> None:
    on_actors = [wait for wait in waits if isinstance(wait, ActorWait)]
    if len(on_actors) == len(waits):
        import ray

        calls = {call.ref: call for wait in on_actors for call in wait.calls}
        for ref in ray.wait(list(calls), timeout=timeout)[0]:
            calls[ref].is_done = True
        return
    woken = threading.Event()
    with contextlib.ExitStack() as stack:
        for wait in waits:
            stack.enter_context(wait.waking(woken.set))
        # Checked again, or a change just before the watchers were added would be missed.
        if not any(wait.is_over() for wait in waits):
            woken.wait(timeout)


def _listed(waits: Sequence[Wait]) -> str:
    return "".join(f"\n  {line}" for line in dict.fromkeys(map(str, waits)))
