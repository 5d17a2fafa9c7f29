"""Calls to workers, whether they are Ray actors or objects in this process.

A call to a worker that is down, or that fails before it replies, gives `LOST`.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from rollflow.core.ray_runtime import is_actor
from rollflow.dataflow.links import link_of
from rollflow.dataflow.messages import Message
from rollflow.dataflow.waiting import LOST, ActorCall, finished_refs


class WorkerFuture:
    """The result of one call to a worker. A worker in this process is called at once."""

    def __init__(self, worker: Any, method: str, *arguments: Any) -> None:
        self._link = link = link_of(worker)
        self._call: ActorCall | None = None
        self._value: Any = LOST
        self._had_ended = link.has_ended
        if not is_actor(worker):
            self._value = getattr(worker, method)(*arguments)
        elif link.is_up():
            self._call = ActorCall(getattr(worker, method).remote(*arguments), link.restart_count)

    def is_ready(self) -> bool:
        """Returns whether `get` would return without waiting."""
        if self._call is None or self._call.restart_count != self._link.restart_count:
            return True
        return bool(finished_refs([self._call.ref]))

    def get(self) -> Any:
        """Waits for the result, and returns it or `LOST`."""
        call, self._call = self._call, None
        if call is not None and call.restart_count == self._link.restart_count:
            was_reported = self._link.has_ended and not self._had_ended
            if not (was_reported or self._link.is_skipped):
                self._value = self._link.result_of(call)
        return self._value


def tell(workers: Sequence[Any], method: str, *arguments: Any, key: Hashable = None) -> None:
    """Calls a method on each worker that is up, before any later call, and waits for no result.

    An actor that a plan is reading from gets it with its next request. If another call with the
    same `key` comes before that, it gets only the later one.
    """
    message = None
    for worker in workers:
        if not is_actor(worker):
            getattr(worker, method)(*arguments)
        elif (link := link_of(worker)).is_up():
            link.post(worker, message := message or Message(method, *arguments), key)


def call_all(workers: Sequence[Any], method: str, *arguments: Any) -> list[Any]:
    """Calls a method on each worker, the actors in parallel, and returns the results in order."""
    actors_first = sorted(range(len(workers)), key=lambda index: not is_actor(workers[index]))
    futures = {index: WorkerFuture(workers[index], method, *arguments) for index in actors_first}
    return [futures[index].get() for index in range(len(workers))]


def results_of(workers: Sequence[Any], method: str, *arguments: Any) -> list[Any]:
    """Returns the results of `call_all` that are not `LOST`."""
    return [result for result in call_all(workers, method, *arguments) if result is not LOST]
