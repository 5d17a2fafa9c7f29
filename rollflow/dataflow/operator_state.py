"""The state of a user's operator or callbacks, and noticing any that is not saved."""

import functools
from typing import Any

from rollflow.core.fingerprints import changed_attributes, fingerprints


class OperatorState:
    """For a method or a partial, the state is that of the object behind it."""

    def __init__(self, operator: Any) -> None:
        while isinstance(operator, functools.partial):
            operator = operator.func
        self.owner: Any = getattr(operator, "__self__", operator)
        self.saves = hasattr(self.owner, "get_state") and hasattr(self.owner, "set_state")
        self._watched = not self.saves and not getattr(self.owner, "resumable", False)
        self._at_first = fingerprints(self.owner) if self._watched else {}

    def unsaved(self, name: str) -> list[str]:
        changed = changed_attributes(self.owner, self._at_first) if self._watched else []
        return [
            f"{name} changes its {first!r}, but has no get_state and set_state. It starts fresh."
            for first in changed[:1]
        ]
