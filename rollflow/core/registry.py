"""Names that users give to their environments, models and distributions."""

import contextlib
import pickle
import sys
from collections.abc import Callable
from typing import Any, ClassVar

from rollflow.core.errors import ConfigError, describe, suggest
from rollflow.core.imports import import_object
from rollflow.core.ray_compat import find_in_tunes_registry

_TUNES_REGISTRY = "ray.tune.registry"


class Registry:
    """Classes and functions of one `kind`, by name.

    If Tune is in use, entries also go into its registry, since that one reaches trials.
    """

    _all: ClassVar[list["Registry"]] = []

    def __init__(self, kind: str, shared_prefix: str | None = None) -> None:
        self.kind = kind
        self._prefix = f"rollflow {kind} " if shared_prefix is None else shared_prefix
        self._entries: dict[str, Callable[..., Any]] = {}
        self._all.append(self)

    def register(self, name: str, entry: Callable[..., Any]) -> None:
        """Adds an entry, or replaces the one of that name."""
        if not isinstance(name, str) or not callable(entry):
            raise ConfigError(
                f"Register a {self.kind} with a name and a class or function, "
                f"not {describe(name)} and {describe(entry)}."
            )
        self._entries[name] = entry
        self.share(name, entry)

    def share(self, name: str, entry: Callable[..., Any]) -> None:
        """Copies an entry into Tune's registry, if Tune is in use."""
        if tune := sys.modules.get(_TUNES_REGISTRY):
            # What cannot be pickled still works in this process.
            with contextlib.suppress(TypeError, pickle.PicklingError):
                tune.register_env(self._prefix + name, entry)

    @classmethod
    def share_all(cls) -> None:
        """Copies every registry's entries into Tune's."""
        for registry in cls._all:
            for name, entry in registry._entries.items():
                registry.share(name, entry)

    def names(self) -> list[str]:
        return list(self._entries)

    def find(self, name: str, shared: bool = True) -> Callable[..., Any] | None:
        """Returns the entry of that name, or None. With `shared`, Tune's registry counts too."""
        if name not in self._entries and shared:
            return find_in_tunes_registry(self._prefix + name)
        return self._entries.get(name)

    def resolve(self, reference: Any) -> Callable[..., Any]:
        """Returns what a registered name or `module:name` stands for, or a callable as it is."""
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
