"""Training on the workers themselves, with every gradient averaged among them."""

import math
import time
import traceback
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from rollflow.batches import Batch, per_policy
from rollflow.core.errors import ConfigError, NonFiniteError, check_count, describe
from rollflow.core.ray_runtime import is_actor
from rollflow.dataflow import LocalIterator, ParallelIterator
from rollflow.dataflow.links import link_of
from rollflow.execution.common import (
    LEARN_ON_BATCH_TIMER,
    WORKER_UPDATE_TIMER,
    Info,
    OnPolicies,
    count_trained,
    get_global_vars,
    get_shared_metrics,
    record_learner_info,
    record_time,
)
from rollflow.execution.multi_gpu import LearnerInfoBuilder
from rollflow.learning.statistics import with_custom_metrics
from rollflow.learning.updater import NonFiniteGradient, PeerLost
from rollflow.policies import GradientPolicy
from rollflow.workers import RolloutWorker, WorkerSet, get_global_worker
from rollflow.workers.calls import results_of, tell
from rollflow.workers.peer_group import join_as_peers, leave_peers
from rollflow.workers.policy_edits import PolicySettings, apply_settings
from rollflow.workers.running_statistics import without_statistics
from rollflow.workers.weights import PackedWeights


def AllReduceTraining(
    batches: ParallelIterator[Batch],
    workers: WorkerSet,
    *,
    num_sgd_iter: int = 1,
    sgd_minibatch_size: int = 0,
    policies: Collection[str] | None = None,
) -> LocalIterator[Info]:
    """Trains each worker on its own `batches`, averaging every gradient. Gives `info` per round.

    `sgd_minibatch_size` is per worker. The local worker gets the weights after each round.
    """
    if not isinstance(batches, ParallelIterator):
        raise TypeError(
            f"AllReduceTraining wants batches that are still on the workers, not "
            f"{describe(batches)}. Start from ParallelRollouts(workers, mode='raw')."
        )
    collect = CollectFromPeers(workers, policies)
    learn = LearnWithPeers(collect.names, num_sgd_iter, sgd_minibatch_size)
    return batches.for_each(learn).batch_across_shards().combine(collect)


class Round(NamedTuple):
    """One worker's report of a round that went well. Only the first sends its weights."""

    info: Info
    env_steps: int
    rows: dict[str, int]
    seconds: float
    checksum: int
    weights: dict[str, PackedWeights] | None


class Failure(NamedTuple):
    """One worker's error. `is_cause` is false if it only lost a peer that had failed."""

    error: Any
    is_cause: bool


class LearnWithPeers:
    """Runs on a worker. A failure is returned, so that the driver can tell cause from effect."""

    def __init__(self, policies: Sequence[str], num_sgd_iter: int, minibatch_size: int) -> None:
        self.policies = policies
        self.num_sgd_iter = check_count("num_sgd_iter", num_sgd_iter)
        self.minibatch_size = check_count("sgd_minibatch_size", minibatch_size, least=0)

    def __call__(self, batch: Batch) -> Round | Failure:
        worker, started = get_global_worker(), time.perf_counter()
        before = {name: worker.get_policy(name).get_state() for name in self.policies}
        try:
            learned = {name: self._learn(worker, name, batch) for name in self.policies}
        except Exception as error:
            leave_peers(worker)
            for name, state in before.items():
                worker.get_policy(name).set_state(state)
            from ray.exceptions import RayTaskError

            sendable = RayTaskError(type(self).__name__, traceback.format_exc(), error)
            return Failure(sendable, is_cause=not isinstance(error, PeerLost))
        info = {name: own for name, own in learned.items() if own is not None}
        weights = worker.packed_weights(self.policies)
        is_first = worker.get_policy(self.policies[0]).learner.peers.rank == 0  # type: ignore[attr-defined]
        return Round(
            info,
            batch.count if info else 0,
            {name: per_policy(batch)[name].count for name in info},
            time.perf_counter() - started,
            _checksum(worker, weights),
            weights if is_first else None,
        )

    def _learn(self, worker: RolloutWorker, name: str, batch: Batch) -> dict[str, Any] | None:
        """Returns a policy's `info`, or None if it has no rows and only follows its peers."""
        policy: Any = worker.get_policy(name)
        if policy.learner.peers is None:
            raise PeerLost("this worker has been brought back, and has no peers yet")
        count, custom = 0, dict[str, Any]()
        if rows := per_policy(batch).get(name):
            rows, custom = worker.before_learning(name, rows)
            count = policy.load_batch_into_buffer(rows)
        if not (counts := [rows for rows in policy.learner.peers.gather(count) if rows]):
            return None
        # Batches may differ in size, yet each worker must take the same number of steps.
        parts = min(math.ceil(max(counts) / (self.minibatch_size or max(counts))), *counts)
        try:
            if not count:
                policy.learner.follow_peers(self.num_sgd_iter * parts)
                policy.weights_version += 1
                return None
            info = policy.learn_epochs(self.num_sgd_iter, 0, parts=parts)
        except (NonFiniteError, NonFiniteGradient) as error:
            if policy.learner.peers.own_were_finite():
                raise PeerLost("the mean gradient is not finite") from error
            raise
        return with_custom_metrics(info, custom)


def _checksum(worker: RolloutWorker, weights: Mapping[str, PackedWeights]) -> int:
    """Returns a checksum of the weights that gradients move. The driver sends the rest."""
    checksum = 0
    for policy_id, packed in weights.items():
        for array in without_statistics(worker.get_policy(policy_id), packed.unpacked()).values():
            checksum = zlib.crc32(array.tobytes(), checksum)
    return checksum


class CollectFromPeers(OnPolicies):
    """Runs on the driver: sends the settings before a round, and takes the results after it."""

    def __init__(self, workers: WorkerSet, policies: Collection[str] | None) -> None:
        super().__init__(workers, policies)
        actors = workers.remote_workers()
        if not actors or not all(map(is_actor, actors)):
            raise ConfigError("All-reducing needs remote workers. Set 'num_workers' to 2 or more.")
        for policy in self.chosen().values():
            if not isinstance(policy, GradientPolicy) or policy.config["framework"] != "torch":
                raise ConfigError(
                    "All-reducing goes through torch.distributed, so it needs a GradientPolicy "
                    "with framework='torch'."
                )
        self.names = list(self.chosen_for_good("AllReduceTraining", exactly=True))
        self._joined = False
        self._restart_counts = self._current_restart_counts()
        self._versions = self._local_versions()

    def _current_restart_counts(self) -> dict[Any, int]:
        return {actor: link_of(actor).restart_count for actor in self.workers.remote_workers()}

    def _local_versions(self) -> list[int]:
        return [policy.weights_version for policy in self.chosen().values()]

    def get_state(self) -> dict[str, Any]:
        """Copies the optimizers to the local policies, for a plan that learns there to go on."""
        first = self.workers.healthy_workers()[:1]
        for states in results_of(first, "apply", _learner_states, self.names):
            for name, policy in self.chosen().items():
                policy.learner.set_state(states[name])
        return {}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._versions = self._local_versions()

    def _on_fetch_start(self) -> None:
        actors = self.workers.remote_workers()
        if not self._joined:
            self._join(actors)
        if self._versions != self._local_versions():  # Someone has set the local weights.
            self.workers.sync_weights(self.names)
        self._joined = False  # Until the round has ended well.
        # Such as a KL penalty that has adapted.
        scalars = {n: PolicySettings(p.hyper.numbers(), {}, {}) for n, p in self.chosen().items()}
        tell(actors, "apply", apply_settings, scalars)

    def _join(self, actors: Sequence[Any]) -> None:
        """Forms the group. Restarted workers first take a survivor's weights and optimizer."""
        while True:
            self.workers.await_healthy()
            counts = self._current_restart_counts()
            if counts != self._restart_counts:
                survivors = (a for a in actors if counts[a] == self._restart_counts[a])
                source = next(survivors, actors[0])
                self.workers.share_learner_state([a for a in actors if a != source], source)
            if join_as_peers(actors, self.names) and counts == self._current_restart_counts():
                self._restart_counts = counts
                return

    def __call__(self, rounds: Sequence[Round | Failure]) -> list[Info]:
        done = [one for one in rounds if isinstance(one, Round)]
        failures = [one for one in rounds if isinstance(one, Failure)]
        has_lost_one = self._restart_counts != self._current_restart_counts()
        if has_lost_one and not any(failure.is_cause for failure in failures):
            return []
        if failures:
            raise max(failures, key=lambda failure: failure.is_cause).error.as_instanceof_cause()
        if len({one.checksum for one in done}) > 1:
            raise RuntimeError(
                "The workers' weights are no longer the same. Something has changed the weights "
                "or the optimizer of some of them alone."
            )
        self._joined = True
        builder = LearnerInfoBuilder()
        for one in done:
            count_trained(one.env_steps, sum(one.rows.values()))
            for name, info in one.info.items():
                builder.add_learn_on_batch_results(info, name, one.rows[name])
        seconds = max(one.seconds for one in done)
        record_time(LEARN_ON_BATCH_TIMER, seconds, sum(one.env_steps for one in done))
        with get_shared_metrics().timers[WORKER_UPDATE_TIMER]:
            [weights] = (one.weights for one in done if one.weights is not None)
            self.workers.local_worker().set_weights(weights)
            self._versions = self._local_versions()
            # What no gradient moves is merged here. Without any, no weights need be sent.
            merged = [
                name
                for name, policy in self.chosen().items()
                if policy.normalizers.moments or (policy.buffers and policy.buffers.get())
            ]
            self.workers.sync_weights(merged, get_global_vars())
        record_learner_info(info := builder.finalize())
        return [info]


def _learner_states(worker: Any, names: Sequence[str]) -> dict[str, Any]:
    return {name: worker.get_policy(name).learner.get_state() for name in names}
