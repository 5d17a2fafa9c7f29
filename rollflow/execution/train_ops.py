"""Operators that update policies and send the weights to the workers."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from rollflow.batches import Batch, SampleBatch, per_policy
from rollflow.core.errors import ConfigError, check_count, check_names, describe, suggest
from rollflow.core.notices import warn_once
from rollflow.execution.common import (
    APPLY_GRADS_TIMER,
    COMPUTE_GRADS_TIMER,
    LAST_TARGET_UPDATE_TS,
    LEARN_ON_BATCH_TIMER,
    LEARNER_STATS_KEY,
    LOAD_BATCH_TIMER,
    NUM_TARGET_UPDATES,
    STEPS_SAMPLED_COUNTER,
    STEPS_TRAINED_COUNTER,
    WORKER_UPDATE_TIMER,
    agent_steps_of,
    check_sample_batch_type,
    count_trained,
    get_global_vars,
    get_shared_metrics,
    record_learner_info,
    step_count,
    steps_so_far,
)
from rollflow.execution.protocols import LocalWorker, Workers
from rollflow.execution.rollout_ops import StandardizeFields
from rollflow.learning.statistics import with_custom_metrics

Info = dict[str, Any]


def do_minibatch_sgd(
    samples: Batch,
    policies: Mapping[str, Any],
    local_worker: LocalWorker | None,
    num_sgd_iter: int,
    sgd_minibatch_size: int,
    standardize_fields: Sequence[str] = (),
    *,
    shuffle: bool = True,
) -> Info:
    """Runs the epochs for each of `policies` that has rows in `samples`, and returns `info`."""
    timers = get_shared_metrics().timers
    batches = rows_for(policies, samples)
    rows = sum(batch.count for batch in batches.values())
    with timers[LOAD_BATCH_TIMER] as timer:
        timer.push_units_processed(rows)
        custom = load_for_training(samples, policies, local_worker, 0, standardize_fields)
    with timers[LEARN_ON_BATCH_TIMER] as timer:
        timer.push_units_processed(rows)
        order = {} if shuffle else {"shuffle": False}
        info = {
            n: policies[n].learn_epochs(num_sgd_iter, sgd_minibatch_size, **order) for n in batches
        }
    return {name: with_custom_metrics(info[name], custom[name]) for name in info}


def load_for_training(
    samples: Batch,
    policies: Mapping[str, Any],
    local_worker: LocalWorker | None,
    buffer_index: int,
    standardize_fields: Sequence[str] = (),
) -> dict[str, Any]:
    """Loads each policy's rows, and gives the custom metrics that callbacks left for each."""
    custom: dict[str, Any] = {}
    for name, batch in rows_for(policies, samples).items():
        ready: Any = StandardizeFields(standardize_fields)(batch) if standardize_fields else batch
        custom[name] = {}
        if local_worker is not None:
            ready, custom[name] = local_worker.before_learning(name, ready)
        policies[name].load_batch_into_buffer(ready, buffer_index)
    return custom


def rows_for(policies: Collection[str], samples: Batch) -> dict[str, SampleBatch]:
    return {name: rows for name, rows in per_policy(samples).items() if name in policies and rows}


class OnPolicies:
    """An operator that works on the named policies, or else on all that are trained."""

    def __init__(self, workers: Workers, policies: Collection[str] | None = None) -> None:
        self.workers = workers
        self.policies = None if policies is None else check_names("policies", policies)
        if self.policies is not None and not self.policies:
            warn_once(
                f"{type(self).__name__} is given no policies. For all that are trained, pass None."
            )
        for name in self.policies or ():
            if name not in (known := workers.local_worker().policy_map):
                raise ConfigError(f"Unknown policy {name!r}. {suggest(name, known)}")

    def chosen(self) -> dict[str, Any]:
        local = self.workers.local_worker()
        trained = filter(local.is_policy_to_train, local.policy_map)
        names = trained if self.policies is None else self.policies
        return {name: local.policy_map[name] for name in names}

    def _send_weights(self, policies: Collection[str], to: Sequence[Any] | None = None) -> None:
        with get_shared_metrics().timers[WORKER_UPDATE_TIMER]:
            self.workers.sync_weights(list(policies), get_global_vars(), to)


class TrainOneStep(OnPolicies):
    """batch → `(batch, info)`. Runs SGD epochs, then sends weights and global vars to all workers.

    An `sgd_minibatch_size` of 0 means the whole batch.
    """

    def __init__(
        self,
        workers: Workers,
        policies: Collection[str] | None = None,
        num_sgd_iter: int = 1,
        sgd_minibatch_size: int = 0,
        *,
        sync_weights: bool = True,
    ) -> None:
        super().__init__(workers, policies)
        self.num_sgd_iter = check_count("num_sgd_iter", num_sgd_iter)
        self.sgd_minibatch_size = check_count("sgd_minibatch_size", sgd_minibatch_size, least=0)
        self.sync_weights = sync_weights
        self.shuffle = True

    def __call__(self, batch: Batch) -> tuple[Batch, Info]:
        local, policies = self.workers.local_worker(), self.chosen()
        sizes = self.num_sgd_iter, self.sgd_minibatch_size
        info = do_minibatch_sgd(batch, policies, local, *sizes, shuffle=self.shuffle)
        agent_steps = sum(rows.count for rows in rows_for(policies, batch).values())
        count_trained(batch.count if agent_steps else 0, agent_steps)
        record_learner_info(info)
        self._send_weights(policies, None if self.sync_weights else [])
        return batch, info


class SyncWeights(OnPolicies):
    """Sends weights and global vars to all workers before each item is asked for, and passes it on.

    After the rollouts, with `sync_weights=False` on the training, many updates cost one sending.
    """

    def _on_fetch_start(self) -> None:
        self._send_weights(self.chosen())

    def __call__(self, item: Any) -> Any:
        return item


def train_one_step(trainer: Any, batch: Batch) -> Info:
    """`TrainOneStep` with the trainer's workers and config. For plans written as a loop."""
    epochs, size = (
        trainer.config.get("num_sgd_iter", 1),
        trainer.config.get("sgd_minibatch_size", 0),
    )
    with trainer.workers.counting():
        return TrainOneStep(trainer.workers, None, epochs, size)(batch)[1]


class ComputeGradients:
    """batch → `(gradients, count)`, on the local worker."""

    def __init__(self, workers: Workers) -> None:
        self.workers = workers

    def __call__(self, batch: Batch) -> tuple[Any, int]:
        check_sample_batch_type(batch)
        with get_shared_metrics().timers[COMPUTE_GRADS_TIMER]:
            gradients, info = self.workers.local_worker().compute_gradients(batch)
        record_learner_info(info)
        trained = sum(rows.count for rows in rows_for(info, batch).values())
        return gradients, step_count(batch.count, trained or batch.count)


class AverageGradients:
    """A list of `(gradients, count)` → one: their mean weighted by count, and the counts' sum."""

    def __call__(self, items: Sequence[tuple[Any, int]]) -> tuple[Any, int]:
        if not isinstance(items, list | tuple) or not items:
            raise TypeError(f"Wanted a list of (gradients, count), but got {describe(items)}.")
        pairs = [_as_gradients_and_count(item) for item in items]
        counts = [count for _, count in pairs]
        return _weighted_mean(pairs), step_count(sum(counts), sum(map(agent_steps_of, counts)))


def _weighted_mean(pairs: Sequence[tuple[Any, int]]) -> Any:
    """A policy or a weight that some lack is averaged over those that have it."""
    pairs = [(gradients, count) for gradients, count in pairs if gradients is not None and count]
    if not pairs:
        return None
    first = pairs[0][0]
    if isinstance(first, Mapping):
        names = dict.fromkeys(name for gradients, _ in pairs for name in gradients)
        return {name: _weighted_mean([(g.get(name), n) for g, n in pairs]) for name in names}
    counts = [count for _, count in pairs]
    if isinstance(first, list | tuple):
        parts = zip(*(gradients for gradients, _ in pairs), strict=True)
        return [_weighted_mean(list(zip(part, counts, strict=True))) for part in parts]
    return sum(np.asarray(gradient) * (count / sum(counts)) for gradient, count in pairs)


def _as_gradients_and_count(item: Any) -> tuple[Any, int]:
    if not (isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], int | np.integer)):
        raise TypeError(f"Wanted (gradients, count), but got {describe(item)}.")
    return item[0], item[1] if isinstance(item[1], int) else int(item[1])


class ApplyGradients(OnPolicies):
    """`(gradients, count)` → None. Applies them locally, then sends the weights.

    They go to all workers or, with `update_all=False`, to the one that sent the gradients.
    """

    def __init__(
        self, workers: Workers, policies: Collection[str] | None = None, update_all: bool = True
    ) -> None:
        super().__init__(workers, policies)
        self.update_all = update_all

    def __call__(self, item: tuple[Any, int]) -> None:
        gradients, count = _as_gradients_and_count(item)
        metrics = get_shared_metrics()
        if not self.update_all and metrics.current_actor is None:
            raise ValueError(
                "ApplyGradients(update_all=False) cannot tell which worker sent these gradients. "
                "Put it after AsyncGradients or gather_async."
            )
        if self.policies is not None:
            gradients = {name: gradients[name] for name in self.policies if name in gradients}
        with metrics.timers[APPLY_GRADS_TIMER] as timer:
            self.workers.local_worker().apply_gradients(gradients)
            timer.push_units_processed(count)
        count_trained(count, count)
        self._send_weights(self.chosen(), None if self.update_all else [metrics.current_actor])


class UpdateTargetNetwork(OnPolicies):
    """Calls `update_target` once `target_update_freq` steps have passed. Passes its item on."""

    def __init__(
        self,
        workers: Workers,
        target_update_freq: int,
        by_steps_trained: bool = False,
        policies: Collection[str] | None = None,
        *,
        repeats: int = 1,
    ) -> None:
        super().__init__(workers, policies)
        self.repeats = check_count("repeats", repeats)
        self.target_update_freq = check_count("target_update_freq", target_update_freq, least=0)
        self._counter = STEPS_TRAINED_COUNTER if by_steps_trained else STEPS_SAMPLED_COUNTER
        self._updated_at = 0

    def __call__(self, item: Any = None) -> Any:
        counters, now = get_shared_metrics().counters, steps_so_far(self._counter)
        if now - self._updated_at >= self.target_update_freq:
            for policy in [*self.chosen().values()] * self.repeats:
                policy.update_target()
            counters[LAST_TARGET_UPDATE_TS] = self._updated_at = now
            counters[NUM_TARGET_UPDATES] += 1
        return item

    def get_state(self) -> dict[str, Any]:
        return {"updated_at": self._updated_at}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._updated_at = state["updated_at"]


class DecayRates(OnPolicies):
    """Multiplies each learning rate by `factor` after every `interval` items, which it passes on.

    The rates are the scalars of `policy.hyper` named `lr` or `*_lr`.
    """

    def __init__(
        self,
        workers: Workers,
        factor: float,
        interval: int,
        policies: Collection[str] | None = None,
    ) -> None:
        super().__init__(workers, policies)
        self.factor, self.interval = factor, check_count("interval", interval)
        self._items = 0
        for policy, name in self._rates() if factor != 1 else ():
            if policy.config.get(f"{name}_schedule"):
                raise ConfigError(
                    f"{name!r} has a schedule and would decay too. Set 'lr_decay' to 1."
                )

    def _rates(self) -> list[tuple[Any, str]]:
        scalars = ((policy, name) for policy in self.chosen().values() for name in policy.hyper)
        return [(policy, name) for policy, name in scalars if f"_{name}".endswith("_lr")]

    def __call__(self, item: Any = None) -> Any:
        self._items += 1
        if self._items % self.interval == 0:
            self._set_rates()
        return item

    def _set_rates(self) -> None:
        for policy, name in self._rates() if self.factor != 1 else ():
            policy.hyper[name] = policy.config[name] * self.factor ** (self._items // self.interval)

    def get_state(self) -> dict[str, Any]:
        return {"items": self._items}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._items = state["items"]
        self._set_rates()


class UpdateKL:
    """Adapts each policy's KL penalty to the KL in `info`, or `(batch, info)`, and passes it on."""

    def __init__(self, workers: Workers) -> None:
        self.workers = workers

    def __call__(self, item: Info | tuple[Batch, Info]) -> Any:
        info = item[-1] if isinstance(item, tuple) and item else item
        if not isinstance(info, dict) or isinstance(info, SampleBatch):
            raise TypeError(f"Wanted info or (batch, info), but got {describe(item)}.")
        for name, policy in self.workers.local_worker().policy_map.items():
            kl = info.get(name, {}).get(LEARNER_STATS_KEY, {}).get("kl")
            if kl is not None and hasattr(policy, "update_kl"):
                policy.update_kl(kl)
            elif name in info and policy.config.get("kl_coeff"):
                raise ConfigError(
                    f"'kl_coeff' is set, so {type(policy).__name__} needs an update_kl method "
                    "and 'kl' among its statistics."
                )
        return item


__all__ = [
    "ApplyGradients",
    "AverageGradients",
    "ComputeGradients",
    "DecayRates",
    "SyncWeights",
    "TrainOneStep",
    "UpdateKL",
    "UpdateTargetNetwork",
    "do_minibatch_sgd",
    "train_one_step",
]
