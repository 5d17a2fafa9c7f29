"""Detects what a user has changed on a model between updates."""

from collections.abc import Callable
from itertools import chain
from typing import Any

from torch import nn

from rollflow.backends.torch import compat


class ModelSnapshot:
    """A model's modules and tensors as they are now. Checking it takes a few microseconds."""

    def __init__(self, model: nn.Module, trains: Callable[[str], bool] = bool) -> None:
        tables = (compat.table(m, kind) for m in model.modules() for kind in compat.TABLES)
        self._tables = [table.values() for table in tables]  # Views, which follow the tables.
        self._members = [*chain(*self._tables)]  # Held, so that no id can be used again.
        self._ids = [*map(id, self._members)]
        self._parameters = dict(model.named_parameters())
        self._memory = self._find_memory()
        pairs = zip(self._parameters.items(), self._memory, strict=True)
        self.trained = {
            name: (id(weight), memory)
            for (name, weight), memory in pairs
            if memory and trains(name)
        }
        """Equal for two snapshots if the same flat weights serve both."""

    def _find_memory(self) -> list[Any]:
        weights = self._parameters.values()
        return [w.requires_grad and (w.data_ptr(), compat.gradient_hooks(w)) for w in weights]

    def has_changed(self) -> bool:
        """Whether anything was added, replaced, frozen, thawed, hooked or given other memory."""
        return [*map(id, chain(*self._tables))] != self._ids or self._find_memory() != self._memory
