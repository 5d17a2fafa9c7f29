"""Noticing what a user has changed on a model between updates, in a few microseconds."""

from typing import Any

import numpy as np
from torch import nn

_PLAIN = int, float, str, np.generic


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


class PythonState:
    """The plain values on a model's modules, as they are now. Tracing freezes them."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = [(path, vars(module)) for path, module in model.named_modules()]
        self._sizes = [len(attributes) for _, attributes in self._modules]
        self._values = self._find()
        self._watched = [
            (attributes, name, value)
            for _, attributes in self._modules
            for name, value in attributes.items()
            if (value is None or isinstance(value, _PLAIN)) and name != "training"
        ]

    def _find(self) -> dict[str, Any]:
        return {
            f"{path}.{name}".lstrip("."): value
            for path, attributes in self._modules
            for name, value in attributes.items()
            if isinstance(value, _PLAIN) and name != "training"
        }

    def changed(self) -> str | None:
        """The name of one that has another value by now."""
        has_no_more = self._sizes == [len(attributes) for _, attributes in self._modules]
        if has_no_more and all([holder.get(name) is old for holder, name, old in self._watched]):  # noqa: C419
            return None
        return next((n for n, value in self._find().items() if value != self._values.get(n)), None)
