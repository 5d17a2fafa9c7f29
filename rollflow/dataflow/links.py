"""How a plan learns of an actor's health. The actor's owner decides what a failure means."""

import math
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from rollflow.core.ray_runtime import is_actor
from rollflow.dataflow.messages import Message, Posted, numbered, send
from rollflow.dataflow.waiting import LOST, ActorCall


class ActorRestarted(RuntimeError):
    """The actor has been restarted, and has lost what it was sent."""

    def __str__(self) -> str:
        return "its process ended, and Ray has started a new one"


class ActorLink:
    """Tracks one actor's health. This base class restarts nothing, and raises every failure."""

    restart_count = 0
    """The number of restarts. A call made before the latest one is lost."""
    has_ended = False
    """Whether its failure has been raised, so that it will not be restarted."""
    is_skipped = False
    """Whether it is treated as down for now, so that nothing waits for it."""
    takes_reports = False
    """Whether each of the actor's answers is to bring the result of its `take_report()`."""

    def is_up(self) -> bool:
        """Whether the actor can take calls."""
        return True

    def restart_calls(self) -> list[ActorCall]:
        """Returns the calls at whose end an actor that is down may be up again."""
        return []

    def seconds_left(self, asked_at: float | None = None) -> float:
        """Returns the time until a call made at `asked_at`, or else the restart, is overdue."""
        return math.inf

    def asked(self, call: ActorCall) -> None:
        """Records a request for an item, which later calls queue behind."""

    def delivered(self) -> None:
        """Records that the actor has given an item."""

    def reported(self, report: Any, asked_at: float) -> None:
        """Takes the report that came with the answer to a request made at `asked_at`."""

    def post(self, actor: Any, message: Message, key: Hashable = None) -> None:
        """Has the message delivered before any later call. It replaces a waiting one of `key`."""
        send(actor, [numbered(message, key)])

    def recipients(self, actor: Any) -> list[Any]:
        """Returns the workers that are meant when weights are sent to `actor`."""
        return [actor]

    def take_messages(self) -> Sequence[Posted]:
        """Returns the messages that are to travel with a request."""
        return ()

    def start_over(self) -> None:
        """Has the actor drop what it has been preparing, because its plan is being restored."""

    def add_reader(self, reader: Any) -> None:
        """Records that a stage requests the actor's items, so that messages can wait for it."""

    def remove_reader(self, reader: Any) -> None:
        """Ends `add_reader`."""

    def result_of(self, call: ActorCall) -> Any:
        """Waits for the call's result. Returns `LOST` after a failure that the plan survives."""
        import ray

        while True:
            try:
                left = self.seconds_left(call.asked_at)
                return ray.get(call.ref, timeout=None if left == math.inf else max(left, 1))
            except Exception as error:
                if type(error) is not ray.exceptions.GetTimeoutError:
                    if not self.handle_error(error):
                        raise
                    return LOST
            if self.seconds_left(call.asked_at) <= 0:
                self.handle_timeout()
                return LOST

    def handle_error(self, error: Exception) -> bool:
        """Handles an error, and returns whether the plan can go on. It may raise a clearer one."""
        return False

    def handle_timeout(self) -> None:
        """Handles a timeout, by raising or by restarting the actor."""

    def least_shared_bytes(self) -> float:
        """Returns the size from which its items travel in shared memory."""
        return math.inf


_DEFAULT_LINK = ActorLink()
_links: weakref.WeakValueDictionary[Any, ActorLink] = weakref.WeakValueDictionary()


def link_of(actor: Any) -> ActorLink:
    """Returns the link registered for `actor`, or one that raises its failures."""
    return _links.get(actor, _DEFAULT_LINK) if is_actor(actor) else _DEFAULT_LINK


def register_link(actor: Any, link: ActorLink) -> None:
    """Makes `link` the actor's. It is held weakly."""
    _links[actor] = link
