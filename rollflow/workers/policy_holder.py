"""`PolicyHolder`: the part of a worker that holds policies, and learns by policy id."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from rollflow.batches import DEFAULT_POLICY_ID, Batch, SampleBatch, per_policy
from rollflow.core.shared_memory import Attachment
from rollflow.dataflow.links import ActorRestarted
from rollflow.dataflow.messages import MessageReceiver
from rollflow.learning.statistics import with_custom_metrics
from rollflow.models.normalizers import Moments
from rollflow.policies import Policy
from rollflow.sampling.callbacks import Hooks
from rollflow.sampling.episodes import FinishedEpisodes
from rollflow.workers.global_worker import forget_global_worker, set_global_worker
from rollflow.workers.league import League
from rollflow.workers.policy_specs import check_is_known
from rollflow.workers.running_statistics import set_statistics
from rollflow.workers.weights import PackedWeights, SharedWeights

T = TypeVar("T")


Statistics = dict[str, tuple[dict[str, Moments], dict[str, Any]]]
"""Normalizers' moments and changed buffers, by policy id."""


class Report(NamedTuple):
    """What a worker has gathered while it sampled. It travels with the worker's next item."""

    episodes: FinishedEpisodes
    statistics: Statistics


class PolicyHolder(MessageReceiver):
    """The base of every worker. A subclass sets the attributes below, and adds `sample`."""

    policy_map: dict[str, Policy]
    policies_to_train: list[str]
    hooks: Hooks
    worker_index: int
    league = League()
    task: Any = None
    _awaits_reinitialization = False

    def __init__(self) -> None:
        self.global_vars: dict[str, Any] = {}
        self._failed_update: Exception | None = None
        self._shared_memory = Attachment()
        self._on_stop: list[Callable[[], None]] = []
        self._on_settle: list[Callable[[], None]] = []
        self.learner_threads: list[Any] = []
        self.scratch: dict[str, Any] = {}
        """For operators that run here and share state with calls from the driver."""

    def become_global_worker(self) -> None:
        """Makes this the worker that `get_global_worker` returns."""
        set_global_worker(self)

    def apply(self, fn: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Returns `fn(worker, *args, **kwargs)`, computed in the worker's process."""
        self._check_is_initialized()
        return fn(self, *args, **kwargs)

    def _check_is_initialized(self) -> None:
        if self._awaits_reinitialization:
            raise ActorRestarted

    def take_episodes(self) -> FinishedEpisodes:
        """Returns the episodes that have ended since the last call."""
        raise NotImplementedError

    def take_report(self) -> Report | None:
        """Returns the results of `take_episodes` and `take_statistics`, unless both are empty."""
        statistics = {name: both for name, both in self.take_statistics().items() if any(both)}
        episodes = self.take_episodes()
        return Report(episodes, statistics) if episodes.total or statistics else None

    def take_statistics(self) -> Statistics:
        """Returns each policy's new normalizer moments and changed buffers since the last call."""
        return {
            name: (
                {key: seen.to_numpy() for key, seen in policy.normalizers.take_pending().items()},
                policy.buffers.take_moved() if policy.buffers else {},
            )
            for name, policy in self.policy_map.items()
        }

    def learn_on_batch(self, samples: Batch) -> dict[str, Any]:
        """Updates each trained policy once on its rows, and returns `info` by policy id."""
        info = {}
        for name, batch in self._trainable(samples).items():
            batch, custom = self.before_learning(name, batch)
            info[name] = with_custom_metrics(self.get_policy(name).learn_on_batch(batch), custom)
        return info

    def before_learning(
        self, policy_id: str, batch: SampleBatch
    ) -> tuple[SampleBatch, dict[str, Any]]:
        """Runs `on_learn_on_batch`, and returns the batch and custom metrics that it leaves."""
        custom: dict[str, Any] = {}
        if self.hooks.learn is not None:
            batch = batch.copy(shallow=True)
            self.hooks.learn(policy=self.get_policy(policy_id), train_batch=batch, result=custom)
        return batch, custom

    def compute_gradients(self, samples: Batch) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the trained policies' gradients and `info`, each by policy id."""
        gradients, info = {}, {}
        for name, batch in self._trainable(samples).items():
            batch, custom = self.before_learning(name, batch)
            gradients[name], computed = self.get_policy(name).compute_gradients(batch)
            info[name] = with_custom_metrics(computed, custom)
        return gradients, info

    def apply_gradients(self, gradients: Mapping[str, Any]) -> None:
        """Takes one optimizer step for each trained policy that `gradients` names."""
        for name in self._trained_among(gradients):
            self.policy_map[name].apply_gradients(gradients[name])

    def _trained_among(self, names: Collection[str]) -> list[str]:
        if not self.league.is_changed:  # Otherwise an unknown one may have been removed.
            self._policies(names)
        return list(filter(self.is_policy_to_train, names))

    def _trainable(self, samples: Batch) -> dict[str, SampleBatch]:
        batches = per_policy(samples)
        return {name: batches[name] for name in self._trained_among(batches) if batches[name].count}

    def get_weights(self, policies: Collection[str] | None = None) -> dict[str, Any]:
        """Returns the weights of these policies, or of all, by policy id."""
        with self.policies_locked():
            return {name: policy.get_weights() for name, policy in self._policies(policies).items()}

    def policies_locked(self) -> contextlib.AbstractContextManager[Any]:
        """Holds every policy's lock, so that no learner thread is in the middle of an update."""
        locks = [policy.lock for policy in self.policy_map.values()]
        return locks[0] if len(locks) == 1 else _holding(locks)

    def packed_weights(self, policies: Collection[str] | None = None) -> dict[str, PackedWeights]:
        """Returns `get_weights` packed for sending, with versions. `set_weights` takes it too."""
        packed = {}
        for name, policy in self._policies(policies).items():
            with policy.lock:
                packed[name] = PackedWeights.of(policy.weights_to_copy(), policy.weights_version)
        return packed

    def set_weights(
        self, weights: Mapping[str, Any], global_vars: Mapping[str, Any] | None = None
    ) -> None:
        """Sets the weights of the policies that `weights` names, and any `global_vars`."""
        for name, policy in self._policies(weights).items():
            with policy.lock:
                given = weights[name]
                if not isinstance(given, PackedWeights):
                    policy.set_weights(given)
                elif given.version is None:
                    set_statistics(policy, given.unpacked())
                else:
                    policy.set_weights(given.unpacked())
                    policy.weights_version = given.version
        if global_vars is not None:
            self.set_global_vars(global_vars)

    def receive_weights(self, weights: Mapping[str, PackedWeights] | SharedWeights) -> None:
        """Sets what `WeightSync` has sent. An error is raised by the next `sample`."""
        try:
            if isinstance(weights, SharedWeights):
                weights = weights.read(self._shared_memory)
            self.set_weights(weights)
            self._failed_update = None
        except Exception as error:
            self._failed_update = error

    def _check_took_weights(self) -> None:
        if self._failed_update is not None:
            raise RuntimeError(
                f"Worker {self.worker_index} could not take the weights it was last sent."
            ) from self._failed_update

    def set_global_vars(self, global_vars: Mapping[str, Any]) -> None:
        """Tells every policy the values that schedules follow, such as `timestep`."""
        self.global_vars = dict(global_vars)
        for policy in self.policy_map.values():
            policy.on_global_var_update(self.global_vars)

    def get_global_vars(self) -> dict[str, Any]:
        """Returns what `set_global_vars` was last given."""
        return self.global_vars

    def get_policy(self, policy_id: str = DEFAULT_POLICY_ID) -> Policy:
        """Returns the policy with this id. Raises `ConfigError` if there is none."""
        check_is_known(policy_id, self.policy_map)
        return self.policy_map[policy_id]

    def _policies(self, names: Collection[str] | None) -> dict[str, Policy]:
        return {
            name: self.get_policy(name) for name in (self.policy_map if names is None else names)
        }

    def is_policy_to_train(self, policy_id: str, batch: Batch | None = None) -> bool:
        """Returns whether `policy_id` is in `policies_to_train`. `batch` is not used."""
        return policy_id in self.policies_to_train

    def get_policies_to_train(self, batch: Batch | None = None) -> set[str]:
        """Returns the ids in `policies_to_train`. `batch` is not used."""
        return set(self.policies_to_train)

    def foreach_policy(self, fn: Callable[[Policy, str], T]) -> list[T]:
        """Returns `fn(policy, policy_id)` for each policy."""
        return [fn(policy, name) for name, policy in self.policy_map.items()]

    def foreach_trainable_policy(self, fn: Callable[[Policy, str], T]) -> list[T]:
        """Returns `fn(policy, policy_id)` for each of `policies_to_train`."""
        return [fn(self.policy_map[name], name) for name in self.policies_to_train]

    def settle(self) -> None:
        """Waits for updates that are under way, such as a learner thread's queued batches."""
        self.settle_threads()
        for function in self._on_settle:
            function()

    def settle_threads(self) -> None:
        """Waits until the learner threads have learned from their queued batches."""
        for thread in self.learner_threads:
            thread.settle()

    def on_settle(self, function: Callable[[], None]) -> None:
        """Has `function` called by every `settle`."""
        self._on_settle.append(function)

    def on_stop(self, function: Callable[[], None]) -> None:
        """Has `function` called, once, when this worker stops."""
        self._on_stop.append(function)

    def stop(self) -> None:
        """Stops the learner threads, and calls the functions given to `on_stop`."""
        while self.learner_threads:
            self.learner_threads.pop().stop()
        while self._on_stop:
            self._on_stop.pop()()
        forget_global_worker(self)


@contextlib.contextmanager
def _holding(locks: list[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for lock in locks:
            stack.enter_context(lock)
        yield
