"""Which actors a plan may give work to, and which it is waiting for."""

from typing import Any


class Scheduler:
    """Tracks the actors of one plan. All of the plan's scopes share it."""

    def __init__(self) -> None:
        self.current_actor: Any = None
        """The actor that made the item now passing through the plan."""
        self.held: set[Any] = set()
        """The actors that `gather_async` gives no new work."""
        self.gatherers: set[Any] = set()
        """The plan's stages that request items from actors."""

    def is_busy(self, actor: Any) -> bool:
        """Whether the plan has asked `actor` for an item that it has yet to receive."""
        return any(gatherer.awaits(actor) for gatherer in self.gatherers)

    def num_answered(self) -> int:
        """Returns how many items the actors have finished that the plan has yet to receive."""
        return sum(gatherer.num_answered() for gatherer in self.gatherers)
