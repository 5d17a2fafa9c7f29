"""A model's trained weights as one flat tensor, and the optimizers that step it."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollflow.core.errors import ConfigError, describe
from rollflow.core.nests import map_leaves
from rollflow.policies.checks import check_same_arrays
from rollflow.policies.hyper import Hyper

_BETA1, _BETA2 = 0.9, 0.999


class FlatWeights:
    """Makes each trained parameter a view of `flat`, so an update is a few large operations."""

    def __init__(self, model: nn.Module) -> None:
        self.parameters = {n: p for n, p in model.named_parameters() if p.requires_grad}
        if not self.parameters:
            raise ConfigError(f"{type(model).__name__} has no weights to train.")
        for name, parameter in self.parameters.items():
            if parameter.dtype != torch.float32:
                raise ConfigError(f"The weight {name} is {parameter.dtype}. Use torch.float32.")
        self._sizes = [parameter.numel() for parameter in self.parameters.values()]
        self.flat = self.join([parameter.detach() for parameter in self.parameters.values()])
        for name, view in self.split(self.flat).items():
            self.parameters[name].data = view
        self._places = {name: (id(p), p.data_ptr()) for name, p in self.parameters.items()}

    def still_backs(self, model: nn.Module) -> bool:
        """False once a weight has been replaced, frozen, thawed or given other memory."""
        now = {n: (id(p), p.data_ptr()) for n, p in model.named_parameters() if p.requires_grad}
        return now == self._places

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([tensor.reshape(-1) for tensor in tensors])

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        parts = zip(self.parameters.items(), flat.split(self._sizes), strict=True)
        return {name: part.view(parameter.shape) for (name, parameter), part in parts}

    def to_host(self, flat: Tensor) -> dict[str, np.ndarray]:
        return {name: part.numpy() for name, part in self.split(flat.clone()).items()}

    def from_host(self, arrays: Mapping[str, np.ndarray], what: str) -> Tensor:
        check_same_arrays(arrays, self.parameters, what)
        return self.join([torch.tensor(arrays[n], dtype=torch.float32) for n in self.parameters])


class FlatAdam:
    """Adam (Kingma and Ba 2015) in plain tensor operations, so that it can be traced."""

    traceable = True
    kind = "adam"

    def __init__(self, weights: FlatWeights, hyper: Hyper, epsilon: float) -> None:
        self._weights = weights
        self._hyper = hyper
        self._epsilon = epsilon
        # The step count is a double: in single precision 1 - 0.999 is wrong in the fifth digit.
        steps = torch.zeros((), dtype=torch.float64)
        self.tensors = [torch.zeros_like(weights.flat), torch.zeros_like(weights.flat), steps]

    def step(self, flat: Tensor, tensors: Sequence[Tensor], gradient: Tensor, go: Tensor) -> None:
        mean, square, steps = tensors
        new_steps = steps + 1
        new_mean = torch.lerp(mean, gradient, 1 - _BETA1)
        new_square = torch.lerp(square, gradient * gradient, 1 - _BETA2)
        rate = self._hyper["lr"] / (1 - _BETA1**new_steps).float()
        spread = (new_square / (1 - _BETA2**new_steps).float()).sqrt() + self._epsilon
        updated = (flat - rate * new_mean / spread, new_mean, new_square, new_steps)
        for old, new in zip((flat, *tensors), updated, strict=True):
            old.copy_(torch.where(go, new, old))

    def over(self, weights: FlatWeights) -> "FlatAdam":
        moved = FlatAdam(weights, self._hyper, self._epsilon)
        moved.set_state(self.get_state())
        return moved

    def get_state(self) -> dict[str, Any]:
        mean, square, steps = self.tensors
        to_host = self._weights.to_host
        return {"mean": to_host(mean), "square": to_host(square), "steps": int(steps)}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """A weight that was frozen then, or did not exist, starts with no moments."""
        self.restore([0, 0, state["steps"]])
        for flat, saved in zip(self.tensors, (state["mean"], state["square"]), strict=False):
            for name, part in self._weights.split(flat).items():
                if name in saved and saved[name].shape == part.shape:
                    part.copy_(torch.tensor(saved[name]))

    def snapshot(self) -> Any:
        return [tensor.clone() for tensor in self.tensors]

    def restore(self, snapshot: Any) -> None:
        for tensor, saved in zip(self.tensors, snapshot, strict=True):
            tensor[...] = saved


class UsersOptimizer:
    """Any `torch.optim.Optimizer`. When `hyper["lr"]` moves, each group's rate moves in step."""

    traceable = False

    def __init__(self, weights: FlatWeights, hyper: Hyper, optimizer: Any, lr: float) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise ConfigError(f"Wanted one torch.optim.Optimizer, not {describe(optimizer)}.")
        self._weights = weights
        self._hyper = hyper
        self._optimizer = optimizer
        self.kind = f"torch.optim.{type(optimizer).__name__}"
        self._shares = [group["lr"] / lr if lr else 1.0 for group in optimizer.param_groups]
        self._lr = lr
        self.tensors: list[Tensor] = []

    def step(self, flat: Tensor, tensors: Sequence[Tensor], gradient: Tensor, go: Tensor) -> None:
        if not go:
            return
        if self._lr != self._hyper.value("lr"):
            self._lr = self._hyper.value("lr")
            for group, share in zip(self._optimizer.param_groups, self._shares, strict=True):
                group["lr"] = share * self._lr
        self._optimizer.zero_grad()
        for name, part in self._weights.split(gradient).items():
            self._weights.parameters[name].grad = part
        self._optimizer.step()

    def over(self, weights: FlatWeights) -> "UsersOptimizer":
        self._weights = weights
        return self

    def get_state(self) -> dict[str, Any]:
        """Its moments. Its settings are left out, since those come from the config."""
        state = {str(index): part for index, part in self.snapshot().items()}
        return {"own": map_leaves(lambda x: x.numpy() if isinstance(x, Tensor) else x, state)}

    def set_state(self, state: Mapping[str, Any]) -> None:
        own = map_leaves(
            lambda x: torch.tensor(x) if isinstance(x, np.ndarray) else x, state["own"]
        )
        self.restore({int(index): part for index, part in own.items()})

    def snapshot(self) -> Any:
        return copy.deepcopy(self._optimizer.state_dict()["state"])

    def restore(self, snapshot: Any) -> None:
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), "state": snapshot})
