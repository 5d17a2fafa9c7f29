"""What a plan knows of an actor's health. Whoever owns the actor decides what a failure means."""

import math
import weakref
from typing import Any

from rollflow.core.ray_runtime import is_actor
from rollflow.dataflow.waiting import LOST, ActorCall


class ActorRestarted(RuntimeError):
    """The actor's process is a new one, which has lost what it was sent."""


class ActorLink:
    """As it stands: an actor that nobody looks after, whose failures are raised."""

    restart_count = 0
    """Goes up with each failure. What was asked before the last one is void."""
    has_ended = False
    """Its failure has been raised, and it will not be brought back."""
    is_excused = False
    """For now it is treated as down, so that nothing waits for it."""

    def is_up(self) -> bool:
        return True

    def restart_call(self) -> ActorCall:
        """While it is down: the call that ends when it can be brought back."""
        raise NotImplementedError

    def seconds_left(self, asked_at: float | None = None) -> float:
        """Until it is overdue with a call made then, or else with its restart_call."""
        return math.inf

    def asked(self, call: ActorCall) -> None:
        """It has been asked for an item, which later calls have to wait behind."""

    def delivered(self) -> None:
        """It has given an item."""

    def result_of(self, call: ActorCall) -> Any:
        """Waits for it. `LOST` if the actor has failed, and the plan can go on without."""
        import ray

        while True:
            try:
                left = self.seconds_left(call.asked_at)
                result = ray.get(call.ref, timeout=None if left == math.inf else max(left, 1))
                if isinstance(result, ActorRestarted):
                    raise result
                return result
            except Exception as error:
                if type(error) is not ray.exceptions.GetTimeoutError:
                    if not self.absorbs(error):
                        raise
                    return LOST
            if self.seconds_left(call.asked_at) <= 0:
                self.overdue()
                return LOST

    def absorbs(self, error: Exception) -> bool:
        """Whether the plan can go on after it. This may raise a clearer error instead."""
        return False

    def overdue(self) -> None:
        """`seconds_left` has run out. Raises, or takes the actor down."""

    def least_shared_bytes(self) -> float:
        """The size from which its items are to travel in shared memory."""
        return math.inf


_UNATTENDED = ActorLink()
_links: weakref.WeakValueDictionary[Any, ActorLink] = weakref.WeakValueDictionary()


def link_of(actor: Any) -> ActorLink:
    return _links.get(actor, _UNATTENDED) if is_actor(actor) else _UNATTENDED


def register_link(actor: Any, link: ActorLink) -> ActorLink:
    """Gives the actor's link: the one it has, or else this, for as long as the caller keeps it."""
    return _links.setdefault(actor, link)
