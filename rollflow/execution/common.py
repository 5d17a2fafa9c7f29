"""The names of counters and timers, and helpers for writing operators."""

from collections.abc import Collection, Sequence
from typing import Any

from rollflow.batches import Batch, SampleBatch, per_policy
from rollflow.batches.sample_batch import check_sample_batch_type
from rollflow.core.errors import check_names, describe
from rollflow.core.notices import warn_once
from rollflow.dataflow.metrics import MetricsContext, current_metrics
from rollflow.learning.statistics import LEARNER_STATS_KEY as LEARNER_STATS_KEY
from rollflow.workers import WorkerSet
from rollflow.workers.policy_specs import check_is_known

Info = dict[str, Any]
"""An update's statistics, by policy id."""

STEPS_SAMPLED_COUNTER = "num_steps_sampled"
STEPS_TRAINED_COUNTER = "num_steps_trained"
AGENT_STEPS_SAMPLED_COUNTER = "num_agent_steps_sampled"
AGENT_STEPS_TRAINED_COUNTER = "num_agent_steps_trained"
STEPS_TRAINED_THIS_ITER_COUNTER = "num_steps_trained_this_iter"
BATCHES_TRAINED_COUNTER = "num_batches_trained"
NUM_TARGET_UPDATES = "num_target_updates"
LAST_TARGET_UPDATE_TS = "last_target_update_ts"

NUM_WEIGHT_BROADCASTS = "num_weight_broadcasts"

LEARNER_INFO = "learner"

SAMPLE_TIMER = "sample"
LOAD_BATCH_TIMER = "load"
LEARN_ON_BATCH_TIMER = "learn"
WORKER_UPDATE_TIMER = "update"
APPLY_GRADS_TIMER = "apply_grad"
COMPUTE_GRADS_TIMER = "compute_grads"
GRAD_WAIT_TIMER = "grad_wait"


def get_shared_metrics() -> MetricsContext:
    """Returns the running plan's metrics. Outside a plan, see them with `metrics_context()`."""
    return current_metrics()


def get_global_vars() -> dict[str, Any]:
    """Returns `{"timestep": steps sampled}` for the whole plan, whatever the scope."""
    return {"timestep": current_metrics().root.counters[STEPS_SAMPLED_COUNTER]}


def steps_so_far(counter: str) -> int:
    """Returns a counter from the nearest scope that has it, since a scope may only train."""
    counting = (scope for scope in current_metrics().lineage() if counter in scope.counters)
    return next((scope.counters[counter] for scope in counting), 0)


# RLlib's names, which the manual offers for ported plans.
_get_shared_metrics = get_shared_metrics
_get_global_vars = get_global_vars
_check_sample_batch_type = check_sample_batch_type


def actor_and_item(operator: Any, item: Any, wanted: str, parts: int = 0) -> tuple[Any, Any]:
    """Checks what `zip_with_source_actor` gives. With `parts`, the item is a tuple of so many."""
    is_pair = isinstance(item, tuple) and len(item) == 2
    if not is_pair or (parts and not (isinstance(item[1], tuple) and len(item[1]) == parts)):
        raise TypeError(
            f"{type(operator).__name__} wants (actor, {wanted}), not {describe(item)}. "
            "Put it after zip_with_source_actor()."
        )
    return item


class StepCount(int):
    """A count of environment steps that carries its agent steps, for items with one count."""

    agent_steps: int


def step_count(env_steps: int, agent_steps: int) -> int:
    """Returns `env_steps`, as a `StepCount` if the two counts differ."""
    if env_steps == agent_steps:
        return env_steps
    count = StepCount(env_steps)
    count.agent_steps = agent_steps
    return count


def agent_steps_of(count: int) -> int:
    return getattr(count, "agent_steps", count)


def count_sampled(batch: Batch) -> Batch:
    """Adds a batch to the counters of sampled steps, and returns it."""
    check_sample_batch_type(batch)
    counters = current_metrics().counters
    counters[STEPS_SAMPLED_COUNTER] += batch.count
    counters[AGENT_STEPS_SAMPLED_COUNTER] += batch.agent_steps()
    return batch


def count_trained(env_steps: int, agent_steps: int) -> None:
    """Adds one batch to the counters of trained steps."""
    counters = current_metrics().counters
    counters[STEPS_TRAINED_COUNTER] += env_steps
    counters[STEPS_TRAINED_THIS_ITER_COUNTER] += env_steps
    counters[AGENT_STEPS_TRAINED_COUNTER] += agent_steps_of(agent_steps)
    counters[BATCHES_TRAINED_COUNTER] += int(env_steps > 0)


def record_info(key: str, by_policy: dict[str, Any]) -> None:
    """Stores entries by policy id under `info[key]`, and keeps those of other policies."""
    for metrics in current_metrics().lineage():
        metrics.info[key] = {**metrics.info.get(key, {}), **by_policy}


def record_learner_info(info: dict[str, Any]) -> None:
    record_info(LEARNER_INFO, info)


def record_time(timer: str, seconds: float, units: int) -> None:
    """Feeds a timer with work that was timed elsewhere."""
    current_metrics().timers[timer].push(seconds)
    current_metrics().timers[timer].push_units_processed(units)


def rows_for(policies: Collection[str], samples: Batch) -> dict[str, SampleBatch]:
    """Returns the rows of each of these policies that has any."""
    return {name: rows for name, rows in per_policy(samples).items() if name in policies and rows}


def count_rows(policies: Collection[str], samples: Batch) -> int:
    """Returns how many rows these policies have in all."""
    return sum(rows.count for name, rows in per_policy(samples).items() if name in policies)


class OnPolicies:
    """The base of operators that work on the policies with the ids `policies`.

    With None, those are the local worker's `policies_to_train`. An unknown id is refused.
    """

    def __init__(self, workers: WorkerSet, policies: Collection[str] | None = None) -> None:
        self.workers = workers
        self.policies = None if policies is None else check_names("policies", policies)
        if self.policies is not None and not self.policies:
            warn_once(
                f"{type(self).__name__} is given no policies. For all that are trained, pass None."
            )
        for name in self.policies or ():
            check_is_known(name, workers.local_worker().policy_map)
            workers.named_by_operators.add(name)

    def chosen_for_good(self, user: str | None = None, exactly: bool = False) -> dict[str, Any]:
        """Like `chosen`, for an operator that is set up for each policy, and so can take no more.

        With `exactly`, it can do with no fewer either. `user` names it in the refusal.
        """
        if self.policies is None:
            self.workers.limit_training(user or type(self).__name__, self.chosen(), exactly)
        return self.chosen()

    def chosen(self) -> dict[str, Any]:
        """Returns the local policies that it works on, by id."""
        local = self.workers.local_worker()
        trained = filter(local.is_policy_to_train, local.policy_map)
        names = trained if self.policies is None else self.policies
        return {name: local.policy_map[name] for name in names}

    def _send_weights(self, policies: Collection[str], to: Sequence[Any] | None = None) -> None:
        with get_shared_metrics().timers[WORKER_UPDATE_TIMER]:
            self.workers.sync_weights(list(policies), get_global_vars(), to)


def check_is_a_result(operator: str, item: Any, after: str = "episodes_total") -> None:
    """Raises unless `item` is a result with the key `after`, which an earlier stage adds."""
    if not isinstance(item, dict) or after not in item:
        earlier = "WinRates" if after == "league" else "StandardMetricsReporting"
        raise TypeError(f"{operator} takes results, so put it after {earlier}.")
