"""Looking after one remote worker: noticing that it has failed, and bringing it back."""

import math
import time
import weakref
from collections.abc import Callable
from typing import Any

from rollflow.core import shared_memory
from rollflow.core.errors import ConfigError, WorkerFailedError
from rollflow.core.notices import logger, printable, warn_once
from rollflow.core.ray_compat import function_caller
from rollflow.core.ray_runtime import node_id
from rollflow.core.settings import Config
from rollflow.dataflow.links import ActorLink, ActorRestarted
from rollflow.dataflow.waiting import ActorCall
from rollflow.workers.rollout_worker import WAS_SAMPLING

# Up to here Ray sends data within the call. Beyond it, shared memory beats Ray's object store.
LARGEST_INLINE_BYTES = 100_000
# A new process has to import its framework, however short the timeout of a call is.
_LEAST_STARTING_TIME_S = 120.0


class WorkerLink(ActorLink):
    """Ray restarts a dead actor under the same handle. It is up again once it has been revived.

    Nothing here blocks, so the other workers go on meanwhile, or for good if it finds no room.
    """

    def __init__(
        self, actor: Any, index: int, settings: Config, reinitialize: Callable[[Any, int], None]
    ) -> None:
        self.actor = actor
        self.index = index
        self.settings = settings
        self._reinitialize = reinitialize
        self._is_down = False
        self._cause: Exception | None = None
        self._failures_in_a_row = 0
        self.longest_wait_s = 0.0
        """The longest time between two of its items."""
        self._heard_at = time.monotonic()
        self._requests: weakref.WeakSet[ActorCall] = weakref.WeakSet()
        self._is_near: bool | None = None
        self._greeting = self._ping()

    def _ping(self) -> ActorCall:
        """Ray retries it until the actor is there. It answers whether it can share our memory."""
        lease = shared_memory.Slots(1, 1).lease() if shared_memory.is_supported() else None
        call = function_caller(self.actor).options(max_task_retries=-1)
        return ActorCall(call.remote(_can_reach, node_id(), lease and lease.address), lease=lease)

    def _is_greeted(self) -> bool:
        import ray

        if self._is_near is None and ray.wait([self._greeting.ref], timeout=0)[0]:
            try:
                self._is_near = ray.get(self._greeting.ref)
            except ActorRestarted:  # From `apply`, where that stands in for `__ray_call__`.
                self._is_near = False
            self._heard_at, self._greeting.lease = time.monotonic(), None
            if not self._is_near and self.settings["transport"] == "shared_memory":
                warn_once(f"Worker {self.index} cannot share memory, so Ray carries its data.")
        return self._is_near is not None

    def _has_started(self) -> bool:
        import ray

        try:
            return self._is_greeted()
        except ray.exceptions.RayError:
            return False  # The next call will meet the same failure, and report it.

    def await_comeback(self) -> None:
        import ray

        while not self.is_up():
            if (left := self.seconds_left()) <= 0:
                self.overdue()
            ray.wait([self._greeting.ref], timeout=None if left == math.inf else left)

    def is_up(self) -> bool:
        import ray

        if self.is_excused or not self._is_down:
            return not self.is_excused
        try:
            if not self._is_greeted():
                return False
        except ray.exceptions.RayError as error:
            raise self._failure(f"cannot be restarted: {_summary(error)}") from error
        self._is_down = False
        self._reinitialize(self.actor, self.restart_count)
        return True

    def restart_call(self) -> ActorCall:
        return self._greeting

    def seconds_left(self, asked_at: float | None = None) -> float:
        if (timeout := self.settings["worker_timeout_s"]) is None:
            return math.inf
        if asked_at is None or not self._has_started():
            timeout = max(timeout, _LEAST_STARTING_TIME_S)
        if max(asked_at or 0, self._heard_at) + timeout <= time.monotonic():
            self._notice_progress()
        return max(asked_at or 0, self._heard_at) + timeout - time.monotonic()

    def ping(self) -> ActorCall:
        """It ends when the actor has done all that it was asked before."""
        return ActorCall(function_caller(self.actor).remote(bool), self.restart_count)

    def answers(self, ping: ActorCall, patience_s: float) -> bool:
        """Waits for as long as the actor finishes some call every `patience_s`."""
        import ray

        while True:
            self._notice_progress()
            left = max(ping.asked_at, self._heard_at) + patience_s - time.monotonic()
            try:
                ray.get(ping.ref, timeout=min(max(left, 0.01), 0.5))
                return True
            except ray.exceptions.GetTimeoutError:
                if left <= 0:
                    return False
            except ray.exceptions.RayError:
                return False

    def asked(self, call: ActorCall) -> None:
        self._requests.add(call)

    def _notice_progress(self) -> None:
        """A call may only have been waiting its turn, behind items that nobody has received yet."""
        import ray

        for call in list(self._requests):
            if call.restart_count == self.restart_count and ray.wait([call.ref], timeout=0)[0]:
                self._requests.discard(call)
                self._heard_at = time.monotonic()

    def delivered(self) -> None:
        self.longest_wait_s = max(self.longest_wait_s, time.monotonic() - self._heard_at)
        self._heard_at, self._failures_in_a_row = time.monotonic(), 0
        self.has_ended = False

    def absorbs(self, error: Exception) -> bool:
        if _is_death(error):
            self._go_down(f"died: {_summary(error)}", error)
            return True
        cause = getattr(error, "cause", error)
        was_sampling = any(str(n).endswith(WAS_SAMPLING) for n in getattr(cause, "__notes__", ()))
        # A wrong setting would be as wrong the next time.
        if self.settings["recreate_failed_workers"] and was_sampling:
            if isinstance(cause, ConfigError):
                return False
            self._go_down(f"raised while sampling: {type(cause).__name__}: {cause}", error)
            return True
        return False

    def overdue(self) -> None:
        import ray

        if self._is_down:
            raise self._failure(
                "has not come back, and the plan cannot go on without it. The cluster may have no "
                f"room for it. It failed with: {_summary(self._cause)}"
            ) from self._cause
        timeout = self.settings["worker_timeout_s"]
        what = f"hung: it gave no answer within 'worker_timeout_s', which is {timeout:g}"
        if self.settings["recreate_failed_workers"]:
            ray.kill(self.actor, no_restart=False)
        self._go_down(what, TimeoutError(what))

    def _go_down(self, what: str, cause: Exception) -> None:
        if not self.settings["recreate_failed_workers"]:
            advice = "With 'recreate_failed_workers' it would be brought back"
            raise self._failure(f"{what}. {advice}") from cause
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= self.settings["max_worker_failures"]:
            times = self._failures_in_a_row
            raise self._failure(f"has failed {times} times in a row. Last it {what}") from cause
        logger.warning("Worker %d %s. It is being brought back.", self.index, printable(what))
        self.restart_count += 1
        self._is_down, self._cause, self._is_near = True, cause, None
        self._heard_at, self._greeting = time.monotonic(), self._ping()

    def _failure(self, what: str) -> WorkerFailedError:
        self.has_ended = True
        return WorkerFailedError(f"Worker {self.index} {what.rstrip('.')}.")

    def least_shared_bytes(self) -> float:
        transport = self.settings["transport"]
        if transport == "object_store" or not (self._has_started() and self._is_near):
            return math.inf
        return 0 if transport == "shared_memory" else LARGEST_INLINE_BYTES


def _can_reach(worker: Any, node: str, address: shared_memory.Address | None) -> bool:
    if address is None or node != node_id():
        return False
    try:
        shared_memory.Attachment().view(address)
    except OSError:
        return False
    return True


def _is_death(error: Exception) -> bool:
    from ray import exceptions

    deaths = (
        ActorRestarted,
        exceptions.RayActorError,
        exceptions.NodeDiedError,
        exceptions.ObjectLostError,
        exceptions.OutOfMemoryError,
    )
    cause = error.cause if isinstance(error, exceptions.RayTaskError) else error
    return isinstance(cause, deaths)


def _summary(error: Exception | None) -> str:
    """Ray's messages run to many lines, with ids and addresses between the reasons."""
    text = str(getattr(error, "cause", None) or error)
    lines = [line for line in text.splitlines() if line.strip() and not line.startswith("\t")]
    return " ".join(lines)[:600].rstrip(".")
