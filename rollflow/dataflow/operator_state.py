"""The state of a user's operator or callbacks."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

from rollflow.core.attributes import PublicData, is_external
from rollflow.core.object_state import ObjectState
from rollflow.core.trust import is_users, package_of


class OperatorState:
    """Saves and restores an operator, by its `get_state` and `set_state` if it has them.

    Of a user's operator without those, it saves what changes in its attributes and its closure.
    For a method or a partial, `owner` is the object behind it.
    """

    def __init__(self, operator: Any) -> None:
        function = operator
        while isinstance(function, functools.partial):
            function = function.func
        self.owner: Any = getattr(function, "__self__", function)
        kind = type(self.owner)
        self.has_methods = hasattr(self.owner, "get_state") and hasattr(self.owner, "set_state")
        self._changes: ObjectState | None = None
        self._unsaved: Mapping[str, str] = {}
        is_stock = package_of(self.owner if inspect.isfunction(self.owner) else kind) == "rollflow"
        has_own_methods = self.has_methods and package_of(self.owner.get_state) != "rollflow"
        is_exempt = is_external(self.owner) or getattr(self.owner, "resumable", False)
        if not (is_stock or has_own_methods or is_exempt):
            changes = ObjectState({"self": self.owner, "call": operator, **_class_members(kind)})
            self._changes = changes if changes.can_change() else None
        self.saves = self.has_methods or self._changes is not None

    def get(self) -> dict[str, Any]:
        state = {"operator": self.owner.get_state()} if self.has_methods else {}
        if self._changes is not None:
            state["attributes"] = self._changes.get()
            self._unsaved = state["attributes"]["unsaved"]
        return state

    def set(self, state: Mapping[str, Any], name: str) -> list[str]:
        """Restores what `get` gave, and returns notices for the user."""
        notices = []
        if self._changes is not None and not (self.has_methods and "attributes" not in state):
            left_out = self._changes.set(state.get("attributes")).left_out
            notices += [f"{name} starts without its {what}." for what in left_out]
        if self.has_methods and "operator" in state:
            self.owner.set_state(state["operator"])
        elif self.has_methods:
            notices.append(f"The checkpoint has no state for {name}, so it starts fresh.")
        return notices

    def unsaved(self, name: str) -> list[str]:
        """Returns a notice for each thing that the last `get` left out."""
        return [
            f"{name} has no get_state and set_state for its {path}: {why}. It starts fresh."
            for path, why in self._unsaved.items()
        ]


def _class_members(kind: type) -> dict[str, Any]:
    """Returns the attributes and methods of those of `kind`'s classes that are a user's."""
    own = [base for base in reversed(kind.__mro__) if is_users(base)]
    members = (pair for base in own for pair in vars(base).items())
    methods = {name: member for name, member in members if inspect.isfunction(member)}
    return {base.__name__: PublicData(base) for base in own} | methods
