"""Named weights that a policy adds to a model, such as a target network's or a critic's."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollflow.backends.torch import compat, state
from rollflow.core.errors import ConfigError
from rollflow.core.nests import Nest
from rollflow.models.calls import run_once


class _Holder(nn.Module):
    """A module that only holds added weights, so that they have dotted names."""


def holders(model: nn.Module) -> dict[str, tuple[Any, str]]:
    """Returns, for each added weight, the table that holds it and its key there."""
    return vars(model).setdefault("_rollflow_added", {})


def add_weights(model: nn.Module, weights: Mapping[str, np.ndarray], trained: bool) -> None:
    device = next((weight.device for weight in model.parameters()), None)
    for name, array in weights.items():
        *path, attribute = name.split(".")
        holder: Any = model
        for part in path:
            if not hasattr(holder, part):
                holder.add_module(part, _Holder())
            if not isinstance(holder := getattr(holder, part), _Holder):
                raise ConfigError(
                    f"The policy adds the weight {name}, but {type(model).__name__} has a "
                    f"{part!r} of its own. Rename that."
                )
        tensor = torch.from_numpy(np.array(array, np.float32, order="C")).to(device)
        holder.register_parameter(attribute, nn.Parameter(tensor, trained))
        holders(model)[name] = compat.table(holder, "parameters"), attribute


def added_weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: holder[key] for name, (holder, key) in holders(model).items()}


def run_with(model: nn.Module, weights: Mapping[str, Tensor], obs: Nest) -> Any:
    with torch.no_grad():
        return state.call_with(model, weights, lambda: run_once(model, obs))[0]


def make_polyak_update(model: nn.Module, sources: Mapping[str, str]) -> Callable[[float], None]:
    def tensor(name: str) -> Tensor:
        if name in (added := holders(model)):
            return added[name][0][added[name][1]]
        path, _, attribute = name.rpartition(".")
        return getattr(model.get_submodule(path), attribute)

    @torch.no_grad()
    def update(share: float) -> None:
        goals = [tensor(name).float() for name in sources.values()]
        compat.lerp_all([*map(tensor, sources)], goals, share)

    return update
