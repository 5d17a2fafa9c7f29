"""The names of counters and timers, and helpers for writing operators."""

from typing import Any

from rollflow.batches import Batch
from rollflow.batches.sample_batch import check_sample_batch_type
from rollflow.core.errors import describe
from rollflow.dataflow.metrics import MetricsContext, current_metrics
from rollflow.learning.statistics import LEARNER_STATS_KEY

STEPS_SAMPLED_COUNTER = "num_steps_sampled"
STEPS_TRAINED_COUNTER = "num_steps_trained"
AGENT_STEPS_SAMPLED_COUNTER = "num_agent_steps_sampled"
AGENT_STEPS_TRAINED_COUNTER = "num_agent_steps_trained"
STEPS_TRAINED_THIS_ITER_COUNTER = "num_steps_trained_this_iter"
BATCHES_TRAINED_COUNTER = "num_batches_trained"
NUM_TARGET_UPDATES = "num_target_updates"
LAST_TARGET_UPDATE_TS = "last_target_update_ts"

LEARNER_INFO = "learner"

SAMPLE_TIMER = "sample"
LOAD_BATCH_TIMER = "load"
LEARN_ON_BATCH_TIMER = "learn"
WORKER_UPDATE_TIMER = "update"
APPLY_GRADS_TIMER = "apply_grad"
COMPUTE_GRADS_TIMER = "compute_grads"
GRAD_WAIT_TIMER = "grad_wait"


def get_shared_metrics() -> MetricsContext:
    """The running plan's metrics. Outside a plan, use `metrics_context()` to see them."""
    return current_metrics()


def get_global_vars() -> dict[str, Any]:
    """The whole plan's, whatever the scope: a policy has one schedule, whoever trains it."""
    return {"timestep": current_metrics().root.counters[STEPS_SAMPLED_COUNTER]}


def steps_so_far(counter: str) -> int:
    """From the nearest scope that counts them. One that only trains has sampled none itself."""
    counting = (scope for scope in current_metrics().lineage() if counter in scope.counters)
    return next((scope.counters[counter] for scope in counting), 0)


_get_shared_metrics = get_shared_metrics
_get_global_vars = get_global_vars
_check_sample_batch_type = check_sample_batch_type


def actor_and_item(operator: Any, item: Any, wanted: str, parts: int = 0) -> tuple[Any, Any]:
    """Checks what `zip_with_source_actor` gives. With `parts`, the item is a tuple of that many."""
    is_pair = isinstance(item, tuple) and len(item) == 2
    if not is_pair or (parts and not (isinstance(item[1], tuple) and len(item[1]) == parts)):
        raise TypeError(
            f"{type(operator).__name__} wants (actor, {wanted}), not {describe(item)}. "
            "Put it after zip_with_source_actor()."
        )
    return item


class StepCount(int):
    """Environment steps that know their agent steps, for items with room for one count."""

    agent_steps: int


def step_count(env_steps: int, agent_steps: int) -> int:
    if env_steps == agent_steps:
        return env_steps
    count = StepCount(env_steps)
    count.agent_steps = agent_steps
    return count


def agent_steps_of(count: int) -> int:
    return getattr(count, "agent_steps", count)


def count_sampled(batch: Batch) -> Batch:
    check_sample_batch_type(batch)
    counters = current_metrics().counters
    counters[STEPS_SAMPLED_COUNTER] += batch.count
    counters[AGENT_STEPS_SAMPLED_COUNTER] += batch.agent_steps()
    return batch


def count_trained(env_steps: int, agent_steps: int) -> None:
    counters = current_metrics().counters
    counters[STEPS_TRAINED_COUNTER] += env_steps
    counters[STEPS_TRAINED_THIS_ITER_COUNTER] += env_steps
    counters[AGENT_STEPS_TRAINED_COUNTER] += agent_steps_of(agent_steps)
    counters[BATCHES_TRAINED_COUNTER] += int(env_steps > 0)


def record_info(key: str, by_policy: dict[str, Any]) -> None:
    """Keeps other policies' entries, which other operators of the plan may have put there."""
    for metrics in current_metrics().lineage():
        metrics.info[key] = {**metrics.info.get(key, {}), **by_policy}


def record_learner_info(info: dict[str, Any]) -> None:
    record_info(LEARNER_INFO, info)


__all__ = [
    "AGENT_STEPS_SAMPLED_COUNTER",
    "AGENT_STEPS_TRAINED_COUNTER",
    "APPLY_GRADS_TIMER",
    "COMPUTE_GRADS_TIMER",
    "GRAD_WAIT_TIMER",
    "LAST_TARGET_UPDATE_TS",
    "LEARNER_INFO",
    "LEARNER_STATS_KEY",
    "LEARN_ON_BATCH_TIMER",
    "LOAD_BATCH_TIMER",
    "NUM_TARGET_UPDATES",
    "SAMPLE_TIMER",
    "STEPS_SAMPLED_COUNTER",
    "STEPS_TRAINED_COUNTER",
    "STEPS_TRAINED_THIS_ITER_COUNTER",
    "WORKER_UPDATE_TIMER",
    "_check_sample_batch_type",
    "_get_global_vars",
    "_get_shared_metrics",
    "check_sample_batch_type",
    "get_global_vars",
    "get_shared_metrics",
]
