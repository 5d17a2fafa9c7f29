"""The model's weights on each device."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollflow.backends.torch import tracing
from rollflow.core.errors import ConfigError
from rollflow.learning.hyper import Hyper
from rollflow.learning.update_rules import FlatLayout


class FlatWeights:
    """Makes each trained parameter a view of `flat`, so an update is a few large operations."""

    def __init__(self, model: nn.Module) -> None:
        self.parameters = {n: p for n, p in model.named_parameters() if p.requires_grad}
        if not self.parameters:
            raise ConfigError(f"{type(model).__name__} has no weights to train.")
        for name, parameter in self.parameters.items():
            if parameter.dtype != torch.float32:
                raise ConfigError(f"The weight {name} is {parameter.dtype}. Use torch.float32.")
        self.layout = FlatLayout({name: p.shape for name, p in self.parameters.items()})
        self.flat = join([parameter.detach() for parameter in self.parameters.values()])
        for name, view in self.split(self.flat).items():
            self.parameters[name].data = view
        self._places = _places(model)

    def still_backs(self, model: nn.Module) -> bool:
        """False once a weight has been replaced, frozen, thawed, hooked or given other memory."""
        return _places(model) == self._places

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        parts = zip(self.layout.shapes.items(), flat.split(self.layout.sizes), strict=True)
        return {name: part.view(shape) for (name, shape), part in parts}

    def leaves_of(self, flat: Tensor) -> dict[str, Tensor]:
        """Views that a gradient can be taken for, with the hooks that the parameters have."""
        views = {name: view.detach().requires_grad_() for name, view in self.split(flat).items()}
        for name, view in views.items():
            for hook in _hooks(self.parameters[name]):
                view.register_hook(hook)
        return views


def _hooks(parameter: Tensor) -> list[Callable[..., Any]]:
    return list((parameter._backward_hooks or {}).values())


def _places(model: nn.Module) -> dict[str, Any]:
    trained = ((name, p) for name, p in model.named_parameters() if p.requires_grad)
    return {name: (id(p), p.data_ptr(), _hooks(p)) for name, p in trained}


def join(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def to_host(tensor: Tensor) -> np.ndarray:
    return tensor.detach().to("cpu", copy=True).numpy()


def untrained_tensors(model: nn.Module) -> dict[str, Tensor]:
    frozen = {name: p for name, p in model.named_parameters() if not p.requires_grad}
    return {**dict(model.named_buffers()), **frozen}


class Tower:
    """The first tower is the model itself."""

    index = 0

    def __init__(self, model: nn.Module, weights: FlatWeights, hyper: Hyper) -> None:
        self._model = model
        self._hyper = hyper
        self.device = weights.flat.device
        self.flat = weights.flat
        self.weights: dict[str, Tensor] = dict(weights.parameters)
        self.untrained = untrained_tensors(model)
        self.scalars: dict[str, Tensor] = {}

    def follow(self, first: "Tower") -> None:
        """Catches up with what has changed between updates."""

    def run(self, function: Callable[[], Any]) -> Any:
        """Calls `function` while the model and `hyper` hold this tower's tensors."""
        return function()


class Replica(Tower):
    """Another tower has tensors of its own, but the same modules.

    So `policy.model` is the right model on every tower, and its Python state cannot drift.
    """

    def __init__(
        self, model: nn.Module, weights: FlatWeights, hyper: Hyper, index: int, device: torch.device
    ) -> None:
        super().__init__(model, weights, hyper)
        self.index, self.device = index, device
        self.flat = torch.empty_like(weights.flat, device=device)
        self.weights = weights.leaves_of(self.flat)
        self.untrained = {}

    def follow(self, first: Tower) -> None:
        self.flat.copy_(first.flat, non_blocking=True)
        self.untrained = self._copies(first.untrained, self.untrained)
        self.scalars = self._copies(dict(self._hyper), self.scalars)

    def _copies(self, originals: dict[str, Tensor], own: dict[str, Tensor]) -> dict[str, Tensor]:
        """In place where it can be, since a compiled step holds on to the scalars."""
        copies = {}
        for name, original in originals.items():
            copy = own.get(name)
            if copy is None or (copy.shape, copy.dtype) != (original.shape, original.dtype):
                copy = torch.empty_like(original, device=self.device)
            copies[name] = copy.copy_(original, non_blocking=True)
        return copies

    def run(self, function: Callable[[], Any]) -> Any:
        with self._hyper.reading(self.scalars):
            return tracing.call_with(self._model, self.weights | self.untrained, function)[0]
