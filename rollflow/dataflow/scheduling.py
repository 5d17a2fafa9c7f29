"""Which actors a plan may give work to, and which it is waiting for."""

from collections.abc import Mapping
from typing import Any

from rollflow.dataflow.answer_order import current_order
from rollflow.dataflow.waiting import ActorCall, finished_calls


class Scheduler:
    """Tracks the actors of one plan. All of the plan's scopes share it."""

    def __init__(self) -> None:
        self.current_actor: Any = None
        """The actor that made the item now passing through the plan."""
        self.held: set[Any] = set()
        """The actors that `gather_async` gives no new work."""
        self.gatherers: set[Any] = set()
        """The plan's stages that request items from actors."""

    def finished(self, question: str, calls: Mapping[int, ActorCall]) -> list[int]:
        """Returns the numbers of some calls that have ended, or none if none has.

        In a replay they are the recorded ones, whose results may have to be waited for.
        """
        return current_order().ask(question, lambda: finished_calls(calls), calls) if calls else []

    def is_busy(self, actor: Any) -> bool:
        """Whether the plan has asked `actor` for an item that it has yet to receive."""
        return any(gatherer.awaits(actor) for gatherer in self.gatherers)

    def num_answered(self) -> int:
        """Returns how many items the actors have finished that the plan has yet to receive."""
        return sum(gatherer.num_answered() for gatherer in self.gatherers)
