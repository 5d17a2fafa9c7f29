"""Workers that train on their own samples, and what operators that merge their work share."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from rollflow.batches import Batch
from rollflow.core.errors import ConfigError, check_count, check_names
from rollflow.dataflow import ParallelIterator, from_actors
from rollflow.execution.common import (
    AGENT_STEPS_SAMPLED_COUNTER,
    STEPS_SAMPLED_COUNTER,
    Info,
    OnPolicies,
    agent_steps_of,
    count_rows,
    count_trained,
    get_global_vars,
    get_shared_metrics,
    record_learner_info,
    step_count,
)
from rollflow.execution.replicas import Significance, replica_of
from rollflow.execution.train_ops import do_minibatch_sgd
from rollflow.workers import WorkerSet, get_global_worker
from rollflow.workers.calls import tell

_UPDATES_BETWEEN_STEP_COUNTS = 20


def LocalTrainOneStep(
    workers: WorkerSet,
    num_sgd_iter: int = 1,
    sgd_minibatch_size: int = 0,
    significance_threshold: float | None = None,
    *,
    per_tensor: bool = False,
    decaying: bool = False,
    standardize_fields: Sequence[str] = (),
    policies: Collection[str] | None = None,
) -> ParallelIterator[Any]:
    """Trains each worker on its own fragments, giving `(info, steps_sampled, steps_trained)`.

    With a threshold, the worker's significant updates come first. They are the changes to
    parameters (or with `per_tensor`, to tensors) that are more than that share of their size. With
    `decaying` it is divided by the root of the worker's number of updates.

    The operator that takes these items counts the steps.
    """
    significance = None
    if significance_threshold is not None:
        significance = Significance.checked(significance_threshold, per_tensor, decaying)
    elif per_tensor or decaying:
        raise ConfigError("per_tensor and decaying need a significance_threshold.")
    train = TrainLocally(
        list(OnPolicies(workers, policies).chosen_for_good("LocalTrainOneStep", exactly=True)),
        check_count("num_sgd_iter", num_sgd_iter),
        check_count("sgd_minibatch_size", sgd_minibatch_size, least=0),
        check_names("standardize_fields", standardize_fields),
        significance,
    )
    return from_actors(workers.sampling_workers(), name="sample").for_each(train)


@dataclasses.dataclass(eq=False)
class TrainLocally:
    """The operator that `LocalTrainOneStep` runs on each worker."""

    policies: Sequence[str]
    epochs: int
    minibatch_size: int
    standardize_fields: Sequence[str]
    significance: Significance | None
    _updates: int = 0

    def __call__(self, batch: Batch) -> tuple[Any, ...]:
        worker = get_global_worker()
        policies = {name: worker.get_policy(name) for name in self.policies}
        replica = replica_of(worker) if self.significance else None  # Before the weights move.
        settings = self.epochs, self.minibatch_size, self.standardize_fields
        info = do_minibatch_sgd(batch, policies, worker, *settings)
        self._updates += 1
        rows = count_rows(policies, batch)
        sampled = step_count(batch.count, batch.agent_steps())
        done = info, sampled, step_count(batch.count if rows else 0, rows)
        if replica is None or self.significance is None:
            return done
        return replica.take_significant(self.policies, self.significance, self._updates), *done

    def get_state(self) -> dict[str, Any]:
        return {"updates": self._updates}

    def set_state(self, state: dict[str, Any]) -> None:
        self._updates = state["updates"]


class MergesLocalWork(OnPolicies):
    """The base of operators that merge into the local policies what remote workers learn."""

    def __init__(self, workers: WorkerSet, policies: Collection[str] | None) -> None:
        super().__init__(workers, policies)
        if not workers.remote_workers():
            raise ConfigError(
                f"{type(self).__name__} merges what remote workers learn, but there are none. "
                "Set 'num_workers' to 2 or more."
            )
        settings = (item for policy in self.chosen().values() for item in policy.config.items())
        self._has_schedules = any(key.endswith("_schedule") and value for key, value in settings)

    def _number_of(self, actor: Any) -> int:
        """Returns an actor's place among the remote workers, from 1 as `worker_index` is."""
        if actor not in (remotes := list(self.workers.remote_workers())):
            raise ValueError(f"{actor} is not one of the remote workers.")
        return remotes.index(actor) + 1

    def _record(self, actor: Any, info: Info, sampled: int, trained: int) -> None:
        """Counts one of a worker's updates, and keeps its schedules in step."""
        counters = get_shared_metrics().counters
        own = f"WorkerIteration/Worker{self._number_of(actor)}"
        counters[own] = updates = counters[own] + 1
        counters[STEPS_SAMPLED_COUNTER] += sampled
        counters[AGENT_STEPS_SAMPLED_COUNTER] += agent_steps_of(sampled)
        count_trained(trained, trained)
        record_learner_info(info)
        self.workers.local_worker().set_global_vars(get_global_vars())
        if self._has_schedules or updates % _UPDATES_BETWEEN_STEP_COUNTS == 0:
            tell([actor], "set_global_vars", get_global_vars(), key="global_vars")
