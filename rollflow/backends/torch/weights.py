"""PyTorch's side of `ModelWeights`: reading, writing, adding and swapping a model's weights."""

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollflow.backends.backend import name_taken
from rollflow.backends.torch import compat
from rollflow.backends.torch.devices import device_of
from rollflow.core.arrays import to_numpy

EXTRA_STATE = "_extra_state"
"""How a `state_dict` key ends that holds what `get_extra_state` returned."""


def stored(tensor: Tensor) -> Tensor:
    """Views a complex double as a pair of doubles, since a checkpoint has no type for it."""
    return torch.view_as_real(tensor) if tensor.dtype == torch.complex128 else tensor


def shapes(model: nn.Module) -> dict[str, Tensor]:
    own = model.state_dict().items()
    return {name: stored(tensor) for name, tensor in own if not name.endswith(EXTRA_STATE)}


def read(model: nn.Module, copy: bool = True) -> dict[str, np.ndarray]:
    if copy:
        return {name: to_numpy(tensor).copy() for name, tensor in shapes(model).items()}
    if (views := _views.get(model)) is None or not views.are_current():
        views = _views[model] = _Views(model)
    return views.arrays


class _Views:
    """NumPy views of a model's weights. Checking them takes a tenth of the time of making them."""

    def __init__(self, model: nn.Module) -> None:
        self.arrays = {name: to_numpy(tensor) for name, tensor in shapes(model).items()}
        kinds = "parameters", "buffers", "children"
        self._tables = [compat.table(module, kind) for module in model.modules() for kind in kinds]
        self._members = self._current_members()
        tensors = (member for member in self._members if isinstance(member, Tensor))
        self._tensors = [tensor for tensor in tensors if tensor.layout is torch.strided]
        self._addresses = [*map(Tensor.data_ptr, self._tensors)]
        # On a GPU, or after a hook of `state_dict`, they are copies.
        self._are_views = {a.ctypes.data for a in self.arrays.values()} <= set(self._addresses)

    def _current_members(self) -> list[Any]:
        return [member for table in self._tables for member in table.values()]

    def are_current(self) -> bool:
        members = self._current_members()
        is_alike = len(members) == len(self._members) and all(map(is_, members, self._members))
        addresses = [*map(Tensor.data_ptr, self._tensors)]
        return self._are_views and is_alike and addresses == self._addresses


_views: weakref.WeakKeyDictionary[nn.Module, _Views] = weakref.WeakKeyDictionary()


def write(model: nn.Module, weights: Mapping[str, np.ndarray]) -> None:
    own = shapes(model)
    given = {n: torch.from_numpy(np.array(weights[n], order="C")) for n in own if n in weights}
    for name, tensor in given.items():
        own[name].copy_(tensor)


def call_with(
    model: nn.Module, stand_ins: Mapping[str, Tensor], function: Callable[[], Any]
) -> tuple[Any, bool]:
    """Calls `function` while the model's named weights and buffers are these tensors.

    Returns its result, and whether the model replaced any of them. `functional_call` would not
    do: it leaves a module that has two names with the stand-ins.
    """
    places = {
        f"{path}.{name}" if path else name: (table, name, original)
        for path, module in model.named_modules(remove_duplicate=False)
        for table in (compat.table(module, "parameters"), compat.table(module, "buffers"))
        for name, original in table.items()
    }
    by_original = {}
    for name, stand_in in stand_ins.items():
        original = places[name][2]
        if original.is_complex() and not stand_in.is_complex():  # No target network follows it.
            continue
        # A target network keeps every weight in single precision.
        is_same_type = stand_in.dtype == original.dtype
        by_original[id(original)] = stand_in if is_same_type else stand_in.to(original.dtype)
    swaps = [place for place in places.values() if id(place[2]) in by_original]
    try:
        for table, name, original in swaps:
            table[name] = by_original[id(original)]
        result = function()
        return result, any(table[name] is not by_original[id(old)] for table, name, old in swaps)
    finally:
        for table, name, original in swaps:
            table[name] = original


class _Holder(nn.Module):
    """A module that only holds added weights, so that they have dotted names."""


def holders(model: nn.Module) -> dict[str, tuple[Any, str]]:
    """Returns, for each added weight, the table that holds it and its key there."""
    return vars(model).setdefault("_rollflow_added", {})


def add(model: nn.Module, weights: Mapping[str, np.ndarray], trained: bool) -> None:
    device = device_of(model)
    for name, array in weights.items():
        *path, attribute = name.split(".")
        holder: Any = model
        for part in path:
            if not hasattr(holder, part):
                holder.add_module(part, _Holder())
            if not isinstance(holder := getattr(holder, part), _Holder):
                raise name_taken(model, name, part)
        tensor = torch.from_numpy(np.array(array, np.float32, order="C")).to(device)
        holder.register_parameter(attribute, nn.Parameter(tensor, trained))
        holders(model)[name] = compat.table(holder, "parameters"), attribute


def added(model: nn.Module) -> dict[str, Tensor]:
    return {name: holder[key] for name, (holder, key) in holders(model).items()}


def _named(model: nn.Module, name: str) -> Tensor:
    if place := holders(model).get(name):
        return place[0][place[1]]
    path, _, attribute = name.rpartition(".")
    return getattr(model.get_submodule(path), attribute)


def current(model: nn.Module, names: Iterable[str]) -> dict[str, Tensor]:
    return {name: _named(model, name) for name in names}


def run_with(model: nn.Module, weights: Mapping[str, Tensor], run: Callable[[], Any]) -> Any:
    return call_with(model, weights, run)[0] if weights else run()


@torch.no_grad()
def without_gradient(run: Callable[[], Any]) -> Any:
    return run()


def make_polyak_update(model: nn.Module, sources: Mapping[str, str]) -> Callable[[float], None]:
    tensor = functools.partial(_named, model)
    sources = {target: name for target, name in sources.items() if not tensor(name).is_complex()}

    @torch.no_grad()
    def update(share: float) -> None:
        goals = [tensor(name).float() for name in sources.values()]
        compat.lerp_all([*map(tensor, sources)], goals, share)

    return update
