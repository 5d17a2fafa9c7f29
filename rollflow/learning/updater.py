"""What a backend implements to update a model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from rollflow.core.nests import Arrays, Nest
from rollflow.core.notices import warn_once
from rollflow.learning.placement import Placement
from rollflow.learning.statistics import Updates
from rollflow.tensors.ops import Tensor

Objective = Callable[[Mapping[str, Any]], tuple[Tensor, dict[str, Any]]]


class NonFiniteGradient(Exception):
    """A learner met one, and has put everything back. These statistics were not finite either."""

    def __init__(self, statistics: Sequence[str] = ()) -> None:
        self.statistics = statistics


class PeerLost(RuntimeError):
    """Another process that this learner averages its gradients with has failed."""


def restore_optimizer(optimizer: Any, saved: Mapping[str, Any]) -> None:
    if saved["kind"] == optimizer.kind:
        optimizer.set_state(saved)
    else:
        warn_once(f"The saved optimizer is {saved['kind']}, so {optimizer.kind} starts fresh.")


class Updater(Protocol):
    """Holds batches on each tower's device, and updates a model on rows of them."""

    @property
    def compilations(self) -> int: ...

    def place(self, placement: Placement) -> None:
        """Moves to these devices, and keeps what it has learned."""

    def load(
        self, names: frozenset[str], read: Callable[[str], Nest], buffer_index: int
    ) -> None: ...

    def add_columns(self, names: Sequence[str], buffer_index: int) -> None:
        """Loads these too, or again."""

    def loaded(self, name: str, buffer_index: int) -> Nest:
        """A column on the first device. It may have rows to spare."""

    def train(self, minibatches: Sequence[np.ndarray], buffer_index: int) -> Updates:
        """One update per minibatch. If any fails, all are undone."""

    def host_gradients(self, rows: np.ndarray, buffer_index: int) -> tuple[Arrays, Updates]: ...

    def apply_host_gradients(self, gradients: Mapping[str, np.ndarray]) -> None: ...

    def get_state(self) -> dict[str, Any]: ...

    def set_state(self, state: Mapping[str, Any]) -> None: ...
