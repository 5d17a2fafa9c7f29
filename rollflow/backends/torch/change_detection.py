"""Noticing what a user has changed on a model between updates, in a few microseconds."""

from typing import Any

from torch import nn


class Structure:
    """A model's modules and tensors as they are now. Walking the model anew would be slower."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._holders = [d for m in modules for d in (m._modules, m._parameters, m._buffers)]
        self._members = self._find_members()  # Held, so that no id can be used again.
        self._ids = [*map(id, self._members)]
        self._parameters = list(model.parameters())
        self._places = self._find_places()

    def _find_members(self) -> list[Any]:
        return [member for holder in self._holders if holder for member in holder.values()]

    def _find_places(self) -> list[Any]:
        return [
            p.requires_grad and (p.data_ptr(), *(p._backward_hooks or {}).values())
            for p in self._parameters
        ]

    def has_changed(self) -> bool:
        """Whether anything was added, replaced, frozen, thawed, hooked or given other memory."""
        return [*map(id, self._find_members())] != self._ids or self._find_places() != self._places
