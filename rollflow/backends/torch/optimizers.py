"""Runs a user's `torch.optim.Optimizer` on flat gradients."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollflow.backends.torch.towers import FlatWeights
from rollflow.core.errors import ConfigError, describe
from rollflow.core.nests import map_leaves
from rollflow.learning.hyper import Hyper


class UsersOptimizer:
    """Wraps any `torch.optim.Optimizer`. Each group's rate is scaled as `hyper[rate]` changes."""

    tensors: Sequence[Tensor] = ()

    def __init__(self, optimizer: Any, hyper: Hyper, rate: str, lr: float) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise ConfigError(f"Wanted one torch.optim.Optimizer, not {describe(optimizer)}.")
        self._optimizer, self._hyper, self._rate, self._lr = optimizer, hyper, rate, lr
        self.kind = f"torch.optim.{type(optimizer).__name__}"
        self._shares = [group["lr"] / lr if lr else 1.0 for group in optimizer.param_groups]

    def attach(self, weights: FlatWeights) -> None:
        """Steps these weights from now on."""
        self._weights = weights
        if self._optimizer.state:  # Loading puts each moment on its weight's device.
            self._load(self._moments())

    def step(self, gradient: Tensor) -> None:
        """Takes one step, in place."""
        if self._lr != self._hyper.value(self._rate):
            self._lr = self._hyper.value(self._rate)
            for group, share in zip(self._optimizer.param_groups, self._shares, strict=True):
                group["lr"] = share * self._lr
        self._optimizer.zero_grad()
        for name, part in self._weights.split(gradient).items():
            self._weights.parameters[name].grad = part
        self._optimizer.step()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Restores the moments if the block raises."""
        before = self._moments()
        try:
            yield
        except BaseException:
            self._load(before)
            raise

    def get_state(self) -> dict[str, Any]:
        """Returns the moments. The settings are left out, since they come from the config."""
        own = {str(index): part for index, part in self._moments().items()}
        return {"own": map_leaves(lambda x: x.numpy(force=True) if torch.is_tensor(x) else x, own)}

    def set_state(self, state: Mapping[str, Any]) -> None:
        own = {int(index): part for index, part in state["own"].items()}
        self._load(map_leaves(lambda x: torch.tensor(x) if isinstance(x, np.ndarray) else x, own))

    def _moments(self) -> Any:
        return copy.deepcopy(self._optimizer.state_dict()["state"])

    def _load(self, moments: Any) -> None:
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), "state": moments})
