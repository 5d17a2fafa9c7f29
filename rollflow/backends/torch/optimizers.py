"""The optimizers that step a model's flat weights."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollflow.backends.torch.towers import FlatWeights, to_host
from rollflow.core.errors import ConfigError, describe
from rollflow.core.nests import map_leaves
from rollflow.learning.hyper import Hyper
from rollflow.learning.update_rules import UpdateRule, restored_state, saved_state
from rollflow.learning.weight_groups import Groups


class BuiltInOptimizer:
    """An update rule with its state. It is plain tensor operations, so it can be traced."""

    traceable = True

    def __init__(self, weights: FlatWeights, rule: UpdateRule) -> None:
        self._weights = weights
        self._rule = rule
        self.kind = rule.kind
        fresh = restored_state(rule, weights.layout)
        self.tensors = [torch.from_numpy(array).to(weights.flat.device) for array in fresh]

    def step(
        self,
        flat: Tensor,
        tensors: Sequence[Tensor],
        gradient: Tensor,
        go: Tensor,
        groups: Groups,
        hyper: Hyper,
    ) -> None:
        updated = self._rule.step(flat, tensors, gradient, groups.rates(hyper))
        updated[0] = groups.bounded(updated[0])
        for old, new in zip((flat, *tensors), updated, strict=True):
            old.copy_(torch.where(go, new, old))

    def over(self, weights: FlatWeights) -> "BuiltInOptimizer":
        moved = BuiltInOptimizer(weights, self._rule)
        moved.set_state(self.get_state())
        return moved

    def get_state(self) -> dict[str, Any]:
        return saved_state(self._rule, self._weights.layout, [to_host(t) for t in self.tensors])

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.restore(map(torch.from_numpy, restored_state(self._rule, self._weights.layout, state)))

    def snapshot(self) -> Any:
        return [tensor.clone() for tensor in self.tensors]

    def restore(self, snapshot: Any) -> None:
        for tensor, saved in zip(self.tensors, snapshot, strict=True):
            tensor.copy_(saved)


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

    def step(
        self, flat: Tensor, tensors: Sequence[Tensor], gradient: Tensor, go: Tensor, *_: Any
    ) -> None:
        """Reading `go` would make the host wait, so it steps anyway, and the learner undoes it."""
        if self._lr != self._hyper.value("lr"):
            self._lr = self._hyper.value("lr")
            for group, share in zip(self._optimizer.param_groups, self._shares, strict=True):
                group["lr"] = share * self._lr
        self._optimizer.zero_grad()
        for name, part in self._weights.split(torch.where(go, gradient, 0)).items():
            self._weights.parameters[name].grad = part
        self._optimizer.step()

    def over(self, weights: FlatWeights) -> "UsersOptimizer":
        self._weights = weights
        self.restore(self.snapshot())  # Loading puts each moment on its weight's device.
        return self

    def get_state(self) -> dict[str, Any]:
        """Its moments. Its settings are left out, since those come from the config."""
        state = {str(index): part for index, part in self.snapshot().items()}
        return {"own": map_leaves(lambda x: to_host(x) if isinstance(x, Tensor) else x, state)}

    def set_state(self, state: Mapping[str, Any]) -> None:
        own = map_leaves(
            lambda x: torch.tensor(x) if isinstance(x, np.ndarray) else x, state["own"]
        )
        self.restore({int(index): part for index, part in own.items()})

    def snapshot(self) -> Any:
        return copy.deepcopy(self._optimizer.state_dict()["state"])

    def restore(self, snapshot: Any) -> None:
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), "state": snapshot})
