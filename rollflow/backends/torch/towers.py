"""The model's weights on each device."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollflow.backends.torch import compat
from rollflow.backends.torch.weights import call_with
from rollflow.learning.hyper import Hyper
from rollflow.learning.update_rules import trained_layout


class FlatWeights:
    """Makes each trained parameter a view of `flat`, so an update is a few large operations."""

    def __init__(self, model: nn.Module, trains: Callable[[str], bool]) -> None:
        self.model = model
        named = model.named_parameters()
        self.parameters = {n: p for n, p in named if p.requires_grad and trains(n)}
        self.layout = trained_layout(model, self.parameters)
        self.flat = join([parameter.detach() for parameter in self.parameters.values()])
        self._views = self.split(self.flat)
        for name, view in self._views.items():
            self.parameters[name].data = view

    def take_back(self) -> None:
        """Makes views again of the parameters that were given other memory, with their values."""
        for name, view in self._views.items():
            weight = self.parameters[name]
            is_alike = (weight.shape, weight.dtype) == (view.shape, view.dtype)
            if weight.data_ptr() != view.data_ptr() and is_alike and weight.device == view.device:
                weight.data = view.copy_(weight.detach().clone())

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        """Returns a view of `flat` for each trained weight."""
        parts = zip(self.layout.shapes.items(), flat.split(self.layout.sizes), strict=True)
        return {name: part.view(shape) for (name, shape), part in parts}

    def leaves_of(self, flat: Tensor) -> dict[str, Tensor]:
        """Returns views that a gradient can be taken for, with the parameters' gradient hooks."""
        views = {name: view.detach().requires_grad_() for name, view in self.split(flat).items()}
        for name, view in views.items():
            for hook in compat.gradient_hooks(self.parameters[name]):
                view.register_hook(hook)
        return views

    def upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.flat.device)

    def download(self, tensor: Tensor) -> np.ndarray:
        return tensor.detach().to("cpu", copy=True).numpy()


def join(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenates tensors of any shapes into one vector."""
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


class Tower:
    """The model's tensors on one device. Tower 0 has the model's own, and the others copies.

    All towers share the model's modules, so `policy.model` is the right model on each of them.
    """

    def __init__(self, source: FlatWeights, hyper: Hyper, index: int, device: torch.device) -> None:
        self.source, self.hyper, self.index, self.device = source, hyper, index, device
        self.flat = torch.empty_like(source.flat, device=device) if index else source.flat
        self.weights = source.leaves_of(self.flat) if index else dict(source.parameters)
        self._views = list(source.split(self.flat).values())
        self.untrained: dict[str, Tensor] = {}
        """The buffers, and the weights that are frozen or are another objective's."""
        self.scalars: dict[str, Tensor] = {}

    @torch.no_grad()
    def copy_from(self, first: "Tower") -> None:
        """Takes the values that the first tower and `hyper` have now."""
        self.flat.copy_(first.flat, non_blocking=True)
        self.untrained = self._copies(first.untrained, self.untrained)
        self.scalars = self._copies(dict(self.hyper), self.scalars)

    def _copies(self, originals: dict[str, Tensor], own: dict[str, Tensor]) -> dict[str, Tensor]:
        """Copies in place where it can, since a compiled step holds on to the scalars."""
        copies = {}
        for name, original in originals.items():
            copy = own.get(name)
            if copy is None or (copy.shape, copy.dtype) != (original.shape, original.dtype):
                copy = torch.empty_like(original, device=self.device)
            copies[name] = copy.copy_(original, non_blocking=True)
        return copies

    def run(self, function: Callable[[], Any]) -> Any:
        """Calls `function` while the model and `hyper` hold this tower's tensors."""
        try:
            if self.index == 0:
                return function()
            with self.hyper.reading(self.scalars):
                return call_with(self.source.model, self.weights | self.untrained, function)[0]
        finally:
            self.restore_views()

    def restore_views(self) -> None:
        """Undoes a move of the weights out of `flat`, which cuDNN makes as it runs an RNN."""
        for weight, view in zip(self.weights.values(), self._views, strict=True):
            if weight.data_ptr() != view.data_ptr():
                weight.data = view
