"""Calling workers, wherever they are. One that is down, or fails meanwhile, gives `LOST`."""

from collections.abc import Sequence
from typing import Any

from rollflow.core.ray_runtime import is_actor
from rollflow.dataflow.links import link_of
from rollflow.dataflow.waiting import LOST, ActorCall


class WorkerFuture:
    """What a worker's method gives, now or later. A worker in this process is called at once."""

    def __init__(self, worker: Any, method: str, *arguments: Any) -> None:
        self._link = link_of(worker)
        self._call: ActorCall | None = None
        self._value: Any = LOST
        self._had_ended = self._link.has_ended
        if not is_actor(worker):
            self._value = getattr(worker, method)(*arguments)
        elif self._link.is_up():
            self._call = ActorCall(
                getattr(worker, method).remote(*arguments), self._link.restart_count
            )

    def is_ready(self) -> bool:
        if self._call is None or self._call.restart_count != self._link.restart_count:
            return True
        import ray

        return bool(ray.wait([self._call.ref], timeout=0)[0])

    def get(self) -> Any:
        call, self._call = self._call, None
        was_reported = self._link.has_ended and not self._had_ended
        if (
            call is not None
            and call.restart_count == self._link.restart_count
            and not (was_reported or self._link.is_excused)
        ):
            self._value = self._link.result_of(call)
        return self._value


def call_all(workers: Sequence[Any], method: str, *arguments: Any) -> list[Any]:
    """The actors all at once, and the results in order."""
    actors_first = sorted(range(len(workers)), key=lambda index: not is_actor(workers[index]))
    answers = {index: WorkerFuture(workers[index], method, *arguments) for index in actors_first}
    return [answers[index].get() for index in range(len(workers))]


def results_of(workers: Sequence[Any], method: str, *arguments: Any) -> list[Any]:
    """Those of `call_all` that came."""
    return [result for result in call_all(workers, method, *arguments) if result is not LOST]
