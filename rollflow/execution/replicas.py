"""A worker's side of sparse exchange: which of its changes are significant, and their wire form."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from rollflow.core.errors import ConfigError
from rollflow.learning.update_rules import FlatLayout
from rollflow.workers.running_statistics import without_statistics


class ExchangedWeights:
    """A policy's weights as one vector, less its normalizers, buffers and any whole numbers.

    Running statistics are not sums of changes: added up, a variance could fall below 0.
    """

    def __init__(self, policy: Any) -> None:
        self._policy = policy
        weights = without_statistics(policy, policy.get_weights())
        floats = {n: np.shape(w) for n, w in weights.items() if np.asarray(w).dtype.kind == "f"}
        self.layout = FlatLayout(floats)

    def get(self) -> np.ndarray:
        return self._flat(self._policy.get_weights())

    def set(self, flat: np.ndarray) -> None:
        self._policy.set_weights(self._policy.get_weights() | self.layout.split(flat))

    def add(self, change: np.ndarray) -> None:
        weights = self._policy.get_weights()
        self._policy.set_weights(weights | self.layout.split(self._flat(weights) + change))

    def _flat(self, weights: Mapping[str, np.ndarray]) -> np.ndarray:
        return self.layout.join({name: weights[name] for name in self.layout.shapes}, "weights")


class Significance(NamedTuple):
    """Gaia's filter, which picks the changes that are worth sending (Hsieh et al. 2017)."""

    threshold: float
    per_tensor: bool = False
    decaying: bool = False

    @classmethod
    def checked(cls, threshold: Any, per_tensor: bool, decaying: bool) -> "Significance":
        if not (isinstance(threshold, int | float | np.number) and 0 <= threshold < math.inf):
            raise ConfigError(f"significance_threshold must be 0 or more, not {threshold!r}.")
        return cls(float(threshold), per_tensor, decaying)

    def of(
        self, unsent: np.ndarray, weights: np.ndarray, layout: FlatLayout, updates: int = 1
    ) -> "SparseUpdate":
        """Returns the significant part of `unsent`. Any change to a weight of 0 is significant."""
        threshold = self.threshold / math.sqrt(updates) if self.decaying else self.threshold
        if not self.per_tensor:
            chosen = np.abs(unsent) > threshold * np.abs(weights)
            return SparseUpdate.of(chosen, unsent[chosen], per_tensor=False)
        pairs = zip(layout.split(unsent).values(), layout.split(weights).values(), strict=True)
        chosen = np.array([np.linalg.norm(u) > threshold * np.linalg.norm(w) for u, w in pairs])
        return SparseUpdate.of(chosen, unsent[np.repeat(chosen, layout.sizes)], per_tensor=True)


class SparseUpdate(NamedTuple):
    """Changes to some parameters, or to some whole tensors."""

    values: np.ndarray
    where: np.ndarray
    """Indices, or if that is smaller a bitmap, whose type is the byte."""
    per_tensor: bool
    entries: int

    @classmethod
    def of(cls, chosen: np.ndarray, values: np.ndarray, per_tensor: bool) -> "SparseUpdate":
        indices = np.flatnonzero(chosen).astype(np.uint16 if len(chosen) <= 2**16 else np.uint32)
        where = min(indices, np.packbits(chosen), key=lambda form: form.nbytes)
        return cls(values.astype(np.float32), where, per_tensor, len(indices))

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.where.nbytes

    def dense(self, layout: FlatLayout) -> np.ndarray:
        chosen = np.zeros(len(layout.sizes) if self.per_tensor else layout.size, bool)
        if self.where.dtype == np.uint8:
            chosen[:] = np.unpackbits(self.where, count=len(chosen))
        else:
            chosen[self.where] = True
        change = np.zeros(layout.size, np.float32)
        change[np.repeat(chosen, layout.sizes) if self.per_tensor else chosen] = self.values
        return change


class Updates(dict[str, SparseUpdate]):
    """One message from a worker, by policy id."""

    basis = 0
    """Which of the driver's `rebase` calls they are changes since."""


class Replica:
    """A worker's copy of the weights. `shared` is the start plus all that it has sent or received.

    Its unsent change is its weights less that. So rounding in the weights is sent on like any other
    change, and the replicas cannot drift apart.
    """

    def __init__(self, policies: Mapping[str, Any]) -> None:
        self.weights = {name: ExchangedWeights(policy) for name, policy in policies.items()}
        self.shared = {name: w.get().astype(np.float64) for name, w in self.weights.items()}
        self._basis = 0

    def unsent(self, name: str) -> np.ndarray:
        return self.weights[name].get() - self.shared[name]

    def take_significant(
        self, policies: Collection[str], significance: Significance, updates: int
    ) -> Updates:
        message = Updates()
        message.basis = self._basis
        for name in policies:
            now, layout = self.weights[name].get(), self.weights[name].layout
            message[name] = significance.of(now - self.shared[name], now, layout, updates)
            self.shared[name] += message[name].dense(layout)
        return message

    def receive(self, message: Mapping[str, SparseUpdate]) -> None:
        for name, update in message.items():
            if update.entries:
                change = update.dense(self.weights[name].layout)
                self.weights[name].add(change)
                self.shared[name] += change

    def rebase(self, basis: int, shared: Mapping[str, np.ndarray]) -> None:
        """Replaces `shared`. Any difference of the weights from it counts as unsent."""
        self._basis = basis
        self.shared |= {name: flat.copy() for name, flat in shared.items()}


def replica_of(worker: Any) -> Replica:
    """Returns a worker's `Replica`, which is made on first use."""
    if "replica" not in worker.scratch:
        worker.scratch["replica"] = Replica(worker.policy_map)
    return worker.scratch["replica"]
