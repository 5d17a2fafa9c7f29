"""Operators that sample batches and shape them."""

import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, overload

import numpy as np

from rollflow.batches import Batch, SampleBatch, compute_advantages, concat_samples, per_policy
from rollflow.batches.columns import standardized
from rollflow.batches.sample_batch import from_rllib, with_policy_batches
from rollflow.core.errors import ConfigError, check_choice, check_count, check_names
from rollflow.core.settings import Config, Section, SmallCount
from rollflow.dataflow import LocalIterator, ParallelIterator, from_actors
from rollflow.execution.common import (
    GRAD_WAIT_TIMER,
    SAMPLE_TIMER,
    count_rows,
    count_sampled,
    get_shared_metrics,
    record_learner_info,
    record_time,
    step_count,
)
from rollflow.execution.learner_stats import LearnerStats
from rollflow.workers import RolloutWorker, WorkerSet, get_global_worker


class AsyncConfig(Section):
    """The config keys of plans that gather from their workers asynchronously."""

    max_requests_in_flight_per_worker: SmallCount = 2
    """With more than 1, a worker has its next job while the driver handles the last."""


def steps_in_flight(workers: WorkerSet, config: Config) -> int:
    """Returns how many steps an asynchronous plan with this config has asked its workers for."""
    sizes = config["rollout_fragment_length"], config["num_envs_per_worker"]
    fragment = math.prod(size for size in sizes if size != "auto")
    return fragment * len(workers.sampling_workers()) * config["max_requests_in_flight_per_worker"]


@overload
def ParallelRollouts(
    workers: WorkerSet, *, mode: Literal["raw"], num_async: int = 1
) -> ParallelIterator[Batch]: ...
@overload
def ParallelRollouts(
    workers: WorkerSet, *, mode: Literal["bulk_sync", "async"] = "bulk_sync", num_async: int = 1
) -> LocalIterator[Batch]: ...
def ParallelRollouts(workers: WorkerSet, *, mode: str = "bulk_sync", num_async: int = 1) -> Any:
    """Returns a stream of the remote workers' samples or, without any, the local worker's.

    `bulk_sync` gives one round of fragments as one batch. `async` gives each fragment as it ends,
    with `num_async` in flight per worker. `raw` gives the `ParallelIterator` itself. In every
    mode, steps count as sampled when they reach the driver.
    """
    check_choice("ParallelRollouts' mode", mode, ("bulk_sync", "async", "raw"))
    if check_count("num_async", num_async) > 1 and mode != "async":
        raise ConfigError(f"num_async needs mode='async', not {mode!r}.")
    fragments = from_actors(workers.sampling_workers(), name="sample").for_each(count_sampled)
    if mode == "raw":
        return fragments
    if mode == "async":
        return fragments.gather_async(num_async)
    return fragments.batch_across_shards().for_each(concat_samples)


def synchronous_parallel_sample(
    *,
    worker_set: WorkerSet,
    max_env_steps: int | None = 1,
    max_agent_steps: int | None = None,
    concat: bool = True,
) -> Any:
    """Samples whole rounds of fragments until they hold that many steps, for a plan as a loop.

    Returns them as one batch or, with `concat=False`, as a list.
    """
    fragments: list[Batch] = []

    def is_enough() -> bool:
        env_steps = sum(fragment.count for fragment in fragments)
        agent_steps = sum(fragment.agent_steps() for fragment in fragments)
        return env_steps >= max(max_env_steps or 1, 1) and agent_steps >= (max_agent_steps or 0)

    with worker_set.counting() as metrics, metrics.timers[SAMPLE_TIMER]:
        while not is_enough():
            fragments += map(count_sampled, worker_set.sample())
    return concat_samples(fragments) if concat else fragments


def AsyncGradients(workers: WorkerSet) -> LocalIterator[tuple[Any, int]]:
    """Returns a stream of `(gradients, count)`, each computed by a worker on its own fragment."""
    computed = ParallelRollouts(workers, mode="raw").for_each(_compute_gradients)
    return computed.gather_async().for_each(_RecordGradients(workers)).named("AsyncGradients")


def _compute_gradients(batch: Batch) -> tuple[Any, dict[str, Any], int, dict[str, int]]:
    worker = get_global_worker()
    versions = {name: policy.weights_version for name, policy in worker.policy_map.items()}
    gradients, info = worker.compute_gradients(batch)
    return gradients, info, step_count(batch.count, count_rows(gradients, batch)), versions


class _RecordGradients:
    """Records the `info` and policy lag that come with a worker's gradients."""

    resumable = True

    def __init__(self, workers: WorkerSet) -> None:
        self._policies = workers.local_worker().policy_map
        self._stats = LearnerStats()
        self._asked_at = self._given_at = time.perf_counter()

    def _on_fetch_start(self) -> None:
        self._asked_at = time.perf_counter()

    def __call__(self, item: tuple[Any, dict[str, Any], int, dict[str, int]]) -> tuple[Any, int]:
        (gradients, info, count, versions), metrics = item, get_shared_metrics()
        busy_s, self._given_at = self._asked_at - self._given_at, time.perf_counter()
        metrics.timers[GRAD_WAIT_TIMER].push(idle_s := self._given_at - self._asked_at)
        present = filter(self._policies.__contains__, gradients)
        lags = [self._policies[name].weights_version - versions[name] for name in present]
        answered = metrics.scheduler.num_answered()
        self._stats.add(idle_s, busy_s, answered, [(lag, lag) for lag in lags])
        metrics.info.update(self._stats.summary())
        record_learner_info(info)
        return gradients, count


class ConcatBatches:
    """For `combine`: holds batches until they have `min_batch_size` steps, then gives one."""

    def __init__(self, min_batch_size: int, count_steps_by: str = "env_steps") -> None:
        self.min_batch_size = check_count("min_batch_size", min_batch_size)
        self.count_steps_by = count_steps_by
        check_choice("count_steps_by", count_steps_by, ("env_steps", "agent_steps"))
        self._held: list[Batch] = []
        self._steps = 0
        self._started_at: float | None = None

    def _on_fetch_start(self) -> None:
        if self._started_at is None:
            self._started_at = time.perf_counter()

    def __call__(self, batch: Batch) -> list[Batch]:
        batch = from_rllib(batch)
        self._on_fetch_start()
        self._held.append(batch)
        self._steps += getattr(batch, self.count_steps_by)()
        if self._steps < self.min_batch_size:
            return []
        joined = concat_samples(self._held)
        record_time(SAMPLE_TIMER, time.perf_counter() - (self._started_at or 0), self._steps)
        self._held, self._steps, self._started_at = [], 0, None
        return [joined]

    def get_state(self) -> dict[str, Any]:
        """Returns the batches that it holds."""
        return {"held": list(self._held), "steps": self._steps}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restores what `get_state` returned."""
        self._held, self._steps = list(state["held"]), state["steps"]


class SelectExperiences:
    """Keeps the rows of `policy_ids`, or else of the policies that `local_worker` trains."""

    def __init__(
        self, policy_ids: Collection[str] | None = None, local_worker: RolloutWorker | None = None
    ) -> None:
        self._is_wanted: Callable[[str], bool]
        if policy_ids is not None:
            self._is_wanted = check_names("policy_ids", policy_ids).__contains__
        elif local_worker is not None:
            self._is_wanted = local_worker.is_policy_to_train
        else:
            raise ConfigError("SelectExperiences needs policy_ids or local_worker.")

    def __call__(self, batch: Batch) -> Batch:
        kept = {name: rows for name, rows in per_policy(batch).items() if self._is_wanted(name)}
        return with_policy_batches(batch, kept)


class StandardizeFields:
    """Returns a copy of a batch in which `fields` have mean 0 and deviation 1 for each policy."""

    def __init__(self, fields: Sequence[str]) -> None:
        self.fields = check_names("fields", fields)

    def __call__(self, batch: Batch) -> Batch:
        return _with_columns(batch, lambda rows: {f: standardized(rows[f]) for f in self.fields})


class ComputeAdvantages:
    """Returns a copy of a batch with GAE from the columns named `rewards` and `values`.

    `out` names the advantages, or is a pair that names the value targets too. By default those
    of `cost_advantages` are `cost_value_targets`. Episodes that are cut short bootstrap from the
    column `next_<values>`.
    """

    def __init__(
        self,
        gamma: float,
        lambda_: float = 1.0,
        rewards: str = SampleBatch.REWARDS,
        values: str = SampleBatch.VF_PREDS,
        out: str | tuple[str, str] = SampleBatch.ADVANTAGES,
    ) -> None:
        if not (0 <= gamma <= 1 and 0 <= lambda_ <= 1):
            raise ConfigError(f"gamma and lambda_ must lie in [0, 1], not {gamma} and {lambda_}.")
        if isinstance(out, str):
            prefix = out.removesuffix(SampleBatch.ADVANTAGES)
            out = out, (f"{out}_" if prefix == out else prefix) + SampleBatch.VALUE_TARGETS
        self.gamma, self.lambda_ = gamma, lambda_
        self.rewards, self.values, self.out = rewards, values, out

    def __call__(self, batch: Batch) -> Batch:
        return _with_columns(batch, self._columns)

    def _columns(self, rows: SampleBatch) -> dict[str, np.ndarray]:
        computed = compute_advantages(rows, self.gamma, self.lambda_, self.rewards, self.values)
        return dict(zip(self.out, computed, strict=True))


def _with_columns(batch: Batch, compute: Callable[[SampleBatch], Mapping[str, Any]]) -> Batch:
    """Returns a copy with new columns, since another branch of the plan may hold the batch."""
    copies = {name: rows.copy(shallow=True) for name, rows in per_policy(batch).items()}
    for rows in copies.values():
        if rows.count:
            rows.update(compute(rows))
    return with_policy_batches(batch, copies)
