"""Detecting that one of a run's actors has failed, and restarting it."""

import math
import re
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
from rollflow.dataflow.answer_order import current_order
from rollflow.dataflow.links import ActorLink, ActorRestarted
from rollflow.dataflow.serialized import LARGEST_INLINE_BYTES
from rollflow.dataflow.waiting import ActorCall, finished_refs
from rollflow.sampling.checks import IN_AN_ENVIRONMENT
from rollflow.workers.rollout_worker import WAS_SAMPLING

# A new process has to import its framework, however short the timeout of a call is.
LEAST_STARTING_TIME_S = 120.0


class RestartingLink(ActorLink):
    """Tracks the health of one actor, which messages call `name`.

    Ray restarts a dead actor under the same handle. It is up again once it has replied to a probe
    and `reinitialize(actor, restart_count)` has been called. `is_up` never blocks, so the other
    actors go on meanwhile.
    """

    def __init__(
        self,
        actor: Any,
        name: str,
        settings: Config,
        reinitialize: Callable[[Any, int], Any] | None = None,
    ) -> None:
        self.actor = actor
        self.name = name
        self.settings = settings
        self._reinitialize = reinitialize
        self.is_down = False
        self._cause: Exception | None = None
        self._failures_in_a_row = 0
        self.longest_wait_s = 0.0
        """The longest time between two of its items."""
        self._last_reply_at = time.monotonic()
        self._requests: weakref.WeakSet[ActorCall] = weakref.WeakSet()
        self._shares_memory: bool | None = None
        self._probe = self._send_probe()

    def _send_probe(self) -> ActorCall:
        """Asks whether the actor can share our memory. Ray retries until the actor is there."""
        lease = shared_memory.Slots(1, 1).lease() if shared_memory.is_supported() else None
        call = function_caller(self.actor).options(max_task_retries=-1)
        ref = call.remote(_can_share_memory, node_id(), lease and lease.address)
        return ActorCall(ref, lease=lease)

    def _has_replied(self) -> bool:
        import ray

        if self._shares_memory is None and finished_refs([self._probe.ref]):
            try:
                self._shares_memory = ray.get(self._probe.ref)
            except ActorRestarted:  # From `apply`, where that stands in for `__ray_call__`.
                self._shares_memory = False
            self._last_reply_at, self._probe.lease = time.monotonic(), None
            if not self._shares_memory and self.settings["transport"] == "shared_memory":
                warn_once(f"{self.name} cannot share memory, so Ray carries its data.")
        return self._shares_memory is not None

    def _has_started(self) -> bool:
        import ray

        try:
            return self._has_replied()
        except ray.exceptions.RayError:
            return False  # The next call will meet the same failure, and report it.

    def await_restart(self) -> None:
        """Blocks until the actor is up. Raises `WorkerFailedError` if that takes too long."""
        import ray

        while not self.is_up():
            if (left := self.seconds_left()) <= 0:
                self.handle_timeout()
            ray.wait([self._probe.ref], timeout=None if left == math.inf else left)

    def is_up(self) -> bool:
        import ray

        if self.is_skipped or not self.is_down:
            return not self.is_skipped
        try:
            if not self._has_replied():
                return False
        except ray.exceptions.RayError as error:
            raise self._failure(f"cannot be restarted: {_summary(error)}") from error
        self.is_down = False
        if self._reinitialize is not None:
            self._reinitialize(self.actor, self.restart_count)
        return True

    def restart_calls(self) -> list[ActorCall]:
        return [self._probe] if self.is_down else []

    def seconds_left(self, asked_at: float | None = None) -> float:
        if (timeout := self.settings["worker_timeout_s"]) is None:
            return math.inf
        if asked_at is None or not self._has_started():
            timeout = max(timeout, LEAST_STARTING_TIME_S)
        if max(asked_at or 0, self._last_reply_at) + timeout <= time.monotonic():
            self._notice_progress()
        return max(asked_at or 0, self._last_reply_at) + timeout - time.monotonic()

    def ping(self) -> ActorCall:
        """Sends an empty call, which ends when the actor has finished all earlier ones."""
        return ActorCall(function_caller(self.actor).remote(bool), self.restart_count)

    def replies_to(self, ping: ActorCall, patience_s: float) -> bool:
        """Waits for a ping, for as long as the actor finishes some call every `patience_s`."""
        import ray

        while True:
            self._notice_progress()
            left = max(ping.asked_at, self._last_reply_at) + patience_s - time.monotonic()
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
        """Counts finished requests as replies, since a later call has had to wait behind them."""
        for call in list(self._requests):
            if call.restart_count == self.restart_count and finished_refs([call.ref]):
                self._requests.discard(call)
                self._last_reply_at = time.monotonic()

    def was_active(self, seconds_ago: float) -> None:
        """Records that the actor has made progress in a long call."""
        self._last_reply_at = max(self._last_reply_at, time.monotonic() - seconds_ago)

    def delivered(self) -> None:
        now = time.monotonic()
        self.longest_wait_s = max(self.longest_wait_s, now - self._last_reply_at)
        self._last_reply_at, self._failures_in_a_row = now, 0
        self.has_ended = False

    def handle_error(self, error: Exception) -> bool:
        if _is_death(error):
            self._go_down(f"died: {_summary(error)}", error)
            return True
        cause = getattr(error, "cause", error)
        notes = [*map(str, getattr(cause, "__notes__", ()))]
        was_sampling = any(note.endswith(WAS_SAMPLING) for note in notes)
        # A wrong setting would be as wrong after a restart.
        can_recover = was_sampling and not isinstance(cause, ConfigError)
        if can_recover and self.settings["recreate_failed_workers"]:
            where = "".join(f". {note}" for note in notes if note.startswith(IN_AN_ENVIRONMENT))
            self._go_down(f"raised while sampling: {type(cause).__name__}: {cause}{where}", error)
            return True
        return False

    def handle_timeout(self) -> None:
        import ray

        if self.is_down:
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
        logger.warning("%s %s. It is being brought back.", self.name, printable(what))
        current_order().close(f"{self.name} has failed")
        self.is_down, self._cause = True, cause
        self._begin_anew()

    def _begin_anew(self) -> None:
        """Gives up the calls in flight, and probes the actor again."""
        self.restart_count += 1
        self._shares_memory = None
        self._last_reply_at, self._probe = time.monotonic(), self._send_probe()

    def _failure(self, what: str) -> WorkerFailedError:
        self.has_ended = True
        return WorkerFailedError(f"{self.name} {what.rstrip('.')}.")

    def least_shared_bytes(self) -> float:
        transport = self.settings["transport"]
        if transport == "object_store" or not (self._has_started() and self._shares_memory):
            return math.inf
        return 0 if transport == "shared_memory" else LARGEST_INLINE_BYTES


def _can_share_memory(worker: Any, node: str, address: shared_memory.Address | None) -> bool:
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
    if not isinstance(error, exceptions.RayTaskError):
        return isinstance(error, deaths)
    # An actor outlives its node's object store by a moment, in which Ray's own core raises in it.
    files = re.findall(r'^ *File "(.*)", line', str(error), re.MULTILINE)
    in_rays_core = bool(files) and files[-1].startswith("python/ray/")
    lost_its_node = in_rays_core and isinstance(error.cause, OSError | exceptions.RaySystemError)
    return lost_its_node or isinstance(error.cause, deaths)


def _summary(error: Exception | None) -> str:
    """Returns an error's message on one line, without Ray's ids and addresses."""
    text = str(getattr(error, "cause", None) or error)
    lines = [line for line in text.splitlines() if line.strip() and not line.startswith("\t")]
    return " ".join(lines)[:600].rstrip(".")
