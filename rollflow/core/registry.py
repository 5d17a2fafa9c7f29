"""Names that users give to their environments, models and distributions."""

from collections.abc import Callable
from typing import Any

from rollflow.core.errors import ConfigError, describe, suggest
from rollflow.core.imports import import_object


class Registry:
    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._entries: dict[str, Callable[..., Any]] = {}

    def register(self, name: str, entry: Callable[..., Any]) -> None:
        if not isinstance(name, str) or not callable(entry):
            raise ConfigError(
                f"Register a {self.kind} with a name and a class or function, "
                f"not {describe(name)} and {describe(entry)}."
            )
        self._entries[name] = entry

    def names(self) -> list[str]:
        return list(self._entries)

    def find(self, name: str) -> Callable[..., Any] | None:
        return self._entries.get(name)

    def resolve(self, reference: Any) -> Callable[..., Any]:
        """What a registered name or `module:name` stands for. A callable stands for itself."""
        found = reference
        if isinstance(reference, str):
            found = self.find(reference)
            if found is None and ":" not in reference:
                raise ConfigError(
                    f"Unknown {self.kind} {reference!r}: give a registered name or "
                    f"'module:Class'. {suggest(reference, self.names())}"
                )
            found = found or import_object(reference)
        if not callable(found):
            raise ConfigError(f"A {self.kind} must be a class or function, not {describe(found)}.")
        return found
