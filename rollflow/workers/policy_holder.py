"""The half of a worker that keeps policies: their weights, and learning by policy id."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

from rollflow.batches import DEFAULT_POLICY_ID, Batch, SampleBatch, per_policy
from rollflow.core.errors import ConfigError, suggest
from rollflow.learning.statistics import with_custom_metrics
from rollflow.models.normalizers import Moments
from rollflow.policies import Policy
from rollflow.sampling.callbacks import Hooks
from rollflow.workers.global_worker import forget_global_worker, set_global_worker
from rollflow.workers.weights import PackedWeights, SharedWeights, WeightsReader

T = TypeVar("T")


class PolicyHolder:
    policy_map: dict[str, Policy]
    policies_to_train: list[str]
    hooks: Hooks
    worker_index: int

    def __init__(self) -> None:
        self.global_vars: dict[str, Any] = {}
        self._failed_update: Exception | None = None
        self._weights_reader = WeightsReader()
        self._on_stop: list[Callable[[], None]] = []
        self._on_settle: list[Callable[[], None]] = []
        self.learner_threads: list[Any] = []
        self.scratch: dict[str, Any] = {}
        """For operators that run here and share state with calls from the driver."""

    def become_global_worker(self) -> None:
        set_global_worker(self)

    def take_statistics(self) -> dict[str, tuple[dict[str, Moments], dict[str, Any]]]:
        """For each policy, since the last call: what its normalisers have seen, and the running
        statistics of its model that have moved.
        """
        return {
            name: (p.normalizers.take_pending(), p.buffers.take_moved() if p.buffers else {})
            for name, p in self.policy_map.items()
        }

    def receive_statistics(self, statistics: Mapping[str, Mapping[str, Any]]) -> None:
        """Takes the normalisers' moments, and those buffers that its own learning does not move."""
        for name, given in statistics.items():
            policy = self.get_policy(name)
            policy.normalizers.set_weights(given)
            if (buffers := policy.buffers) is not None:
                buffers.set({n: w for n, w in given.items() if n not in buffers.ever_moved})

    def learn_on_batch(self, samples: Batch) -> dict[str, Any]:
        info = {}
        for name, batch in self._trainable(samples).items():
            batch, custom = self.before_learning(name, batch)
            info[name] = with_custom_metrics(self.get_policy(name).learn_on_batch(batch), custom)
        return info

    def before_learning(
        self, policy_id: str, batch: SampleBatch
    ) -> tuple[SampleBatch, dict[str, Any]]:
        """The batch and the custom metrics that `on_learn_on_batch` leaves."""
        custom: dict[str, Any] = {}
        if self.hooks.learn is not None:
            batch = batch.copy(shallow=True)
            self.hooks.learn(policy=self.get_policy(policy_id), train_batch=batch, result=custom)
        return batch, custom

    def compute_gradients(self, samples: Batch) -> tuple[dict[str, Any], dict[str, Any]]:
        """Gradients and `info`, each by policy id."""
        gradients, info = {}, {}
        for name, batch in self._trainable(samples).items():
            batch, custom = self.before_learning(name, batch)
            gradients[name], computed = self.get_policy(name).compute_gradients(batch)
            info[name] = with_custom_metrics(computed, custom)
        return gradients, info

    def apply_gradients(self, gradients: Mapping[str, Any]) -> None:
        for name, policy in self._policies(gradients).items():
            if self.is_policy_to_train(name):
                policy.apply_gradients(gradients[name])

    def _trainable(self, samples: Batch) -> dict[str, SampleBatch]:
        batches = per_policy(samples)
        trained = filter(self.is_policy_to_train, self._policies(batches))
        return {name: batches[name] for name in trained if batches[name].count}

    def get_weights(self, policies: Collection[str] | None = None) -> dict[str, Any]:
        with self.policies_locked():
            return {name: policy.get_weights() for name, policy in self._policies(policies).items()}

    @contextlib.contextmanager
    def policies_locked(self) -> Iterator[None]:
        """No learner thread is in the middle of an update meanwhile."""
        with contextlib.ExitStack() as stack:
            for policy in self.policy_map.values():
                stack.enter_context(policy.lock)
            yield

    def packed_weights(self, policies: Collection[str] | None = None) -> dict[str, PackedWeights]:
        """The weights as they travel. `set_weights` takes these too."""
        with self.policies_locked():
            return {
                name: PackedWeights.of(policy.get_weights(), policy.weights_version)
                for name, policy in self._policies(policies).items()
            }

    def set_weights(
        self, weights: Mapping[str, Any], global_vars: Mapping[str, Any] | None = None
    ) -> None:
        for name, policy in self._policies(weights).items():
            with policy.lock:
                if isinstance(given := weights[name], PackedWeights):
                    policy.set_weights(given.unpacked())
                    policy.weights_version = given.version
                else:
                    policy.set_weights(given)
        if global_vars is not None:
            self.set_global_vars(global_vars)

    def receive_weights(
        self,
        weights: Mapping[str, PackedWeights] | SharedWeights,
        global_vars: Mapping[str, Any] | None,
    ) -> None:
        """`set_weights` for a sender that does not wait. If it fails, so does the next `sample`."""
        try:
            if isinstance(weights, SharedWeights):
                weights = self._weights_reader.read(weights)
            self.set_weights(weights, global_vars)
            self._failed_update = None
        except Exception as error:
            self._failed_update = error

    def _check_took_weights(self) -> None:
        if self._failed_update is not None:
            raise RuntimeError(
                f"Worker {self.worker_index} could not take the weights it was last sent."
            ) from self._failed_update

    def set_global_vars(self, global_vars: Mapping[str, Any]) -> None:
        self.global_vars = dict(global_vars)
        for policy in self.policy_map.values():
            policy.on_global_var_update(self.global_vars)

    def get_global_vars(self) -> dict[str, Any]:
        return self.global_vars

    def get_policy(self, policy_id: str = DEFAULT_POLICY_ID) -> Policy:
        if policy_id not in self.policy_map:
            raise ConfigError(
                f"Unknown policy {policy_id!r}. {suggest(policy_id, self.policy_map)}"
            )
        return self.policy_map[policy_id]

    def _policies(self, names: Collection[str] | None) -> dict[str, Policy]:
        return {
            name: self.get_policy(name) for name in (self.policy_map if names is None else names)
        }

    def is_policy_to_train(self, policy_id: str, batch: Batch | None = None) -> bool:
        return policy_id in self.policies_to_train

    def get_policies_to_train(self, batch: Batch | None = None) -> set[str]:
        return set(self.policies_to_train)

    def foreach_policy(self, fn: Callable[[Policy, str], T]) -> list[T]:
        """`fn(policy, policy_id)` for each."""
        return [fn(policy, name) for name, policy in self.policy_map.items()]

    def foreach_trainable_policy(self, fn: Callable[[Policy, str], T]) -> list[T]:
        return [fn(self.policy_map[name], name) for name in self.policies_to_train]

    def settle(self) -> None:
        """Waits for what is on its way to the weights, such as a learner thread's batches."""
        for function in self._on_settle:
            function()

    def on_settle(self, function: Callable[[], None]) -> None:
        self._on_settle.append(function)

    def on_stop(self, function: Callable[[], None]) -> None:
        """Has `function` called, once, when this worker stops."""
        self._on_stop.append(function)

    def stop(self) -> None:
        while self.learner_threads:
            self.learner_threads.pop().stop()
        while self._on_stop:
            self._on_stop.pop()()
        forget_global_worker(self)
