"""Operators that update policies and send the weights to the workers."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from rollflow.batches import Batch, SampleBatch
from rollflow.batches.sample_batch import check_sample_batch_type, is_batch
from rollflow.core.errors import ConfigError, check_count, describe
from rollflow.core.notices import warn_once
from rollflow.dataflow import NotReady
from rollflow.dataflow.linear_stages import check_operator
from rollflow.dataflow.operator_state import OperatorState
from rollflow.dataflow.stage import name_of
from rollflow.execution.common import (
    APPLY_GRADS_TIMER,
    COMPUTE_GRADS_TIMER,
    LAST_TARGET_UPDATE_TS,
    LEARN_ON_BATCH_TIMER,
    LEARNER_INFO,
    LOAD_BATCH_TIMER,
    NUM_TARGET_UPDATES,
    STEPS_SAMPLED_COUNTER,
    STEPS_TRAINED_COUNTER,
    Info,
    OnPolicies,
    agent_steps_of,
    count_rows,
    count_trained,
    get_shared_metrics,
    record_learner_info,
    rows_for,
    step_count,
    steps_so_far,
)
from rollflow.execution.rollout_ops import StandardizeFields
from rollflow.learning.statistics import LEARNER_STATS_KEY, merged_info, with_custom_metrics
from rollflow.policies import PPOPolicy
from rollflow.workers import RolloutWorker, WorkerSet


def do_minibatch_sgd(
    samples: Batch,
    policies: Mapping[str, Any],
    local_worker: RolloutWorker | None,
    num_sgd_iter: int,
    sgd_minibatch_size: int,
    standardize_fields: Sequence[str] = (),
    *,
    shuffle: bool = True,
    objective: str | None = None,
) -> Info:
    """Runs SGD epochs for each of `policies` that has rows in `samples`, and returns `info`.

    `local_worker` runs the `on_learn_on_batch` callback. `standardize_fields` names columns to
    standardise first.
    """
    timers, rows = get_shared_metrics().timers, count_rows(policies, samples)
    with timers[LOAD_BATCH_TIMER] as timer:
        timer.push_units_processed(rows)
        custom = load_for_training(samples, policies, local_worker, 0, standardize_fields)
    # A user's learn_epochs need not take these.
    options: dict[str, Any] = {} if shuffle else {"shuffle": False}
    options |= {"objective": objective} if objective else {}
    with timers[LEARN_ON_BATCH_TIMER] as timer:
        timer.push_units_processed(rows)
        return learn_from_loaded(policies, custom, num_sgd_iter, sgd_minibatch_size, **options)


def load_for_training(
    samples: Batch,
    policies: Mapping[str, Any],
    local_worker: RolloutWorker | None,
    buffer_index: int,
    standardize_fields: Sequence[str] = (),
) -> dict[str, Any]:
    """Loads each policy's rows, and returns the custom metrics that callbacks left for each."""
    custom: dict[str, Any] = {}
    for name, batch in rows_for(policies, samples).items():
        ready: Any = StandardizeFields(standardize_fields)(batch) if standardize_fields else batch
        custom[name] = {}
        if local_worker is not None:
            ready, custom[name] = local_worker.before_learning(name, ready)
        policies[name].load_batch_into_buffer(ready, buffer_index)
    return custom


def learn_from_loaded(
    policies: Mapping[str, Any], custom: Mapping[str, Any], *arguments: Any, **options: Any
) -> Info:
    """Calls `learn_epochs` on each policy that `load_for_training` loaded, and returns `info`."""
    return {
        name: with_custom_metrics(policies[name].learn_epochs(*arguments, **options), metrics)
        for name, metrics in custom.items()
    }


class TrainOneStep(OnPolicies):
    """Trains on a batch, sends the weights to all workers, and returns `(batch, info)`.

    Each of `policies` runs `num_sgd_iter` epochs in minibatches of `sgd_minibatch_size` rows, where
    0 is the whole batch. With `objective`, only that one is stepped. With `sync_weights=False`
    nothing is sent. Given another's `(batch, info)`, it adds to that `info`, and the batch's steps
    are not counted again.
    """

    def __init__(
        self,
        workers: WorkerSet,
        policies: Collection[str] | None = None,
        num_sgd_iter: int = 1,
        sgd_minibatch_size: int = 0,
        *,
        objective: str | None = None,
        sync_weights: bool = True,
    ) -> None:
        super().__init__(workers, policies)
        self.objective = objective
        for policy in self.chosen().values() if objective is not None else ():
            policy.check_objective(objective)
        self.num_sgd_iter = check_count("num_sgd_iter", num_sgd_iter)
        self.sgd_minibatch_size = check_count("sgd_minibatch_size", sgd_minibatch_size, least=0)
        self.sync_weights = sync_weights
        self.shuffle = True

    def __call__(self, item: Any) -> tuple[Batch, Info]:
        is_pair = isinstance(item, tuple) and len(item) == 2 and is_batch(item[0])
        batch, earlier = item if is_pair else (item, None)
        local, policies = self.workers.local_worker(), self.chosen()
        sizes = self.num_sgd_iter, self.sgd_minibatch_size
        info = do_minibatch_sgd(
            batch, policies, local, *sizes, shuffle=self.shuffle, objective=self.objective
        )
        if earlier is None:
            agent_steps = count_rows(policies, batch)
            count_trained(batch.count if agent_steps else 0, agent_steps)
        else:
            info = _laid_over(earlier, info)
        # A result is to show every objective, whichever was stepped last.
        recorded = get_shared_metrics().info.get(LEARNER_INFO, {}) if self.objective else {}
        record_learner_info(_laid_over(recorded, info) if recorded else info)
        self._send_weights(policies, None if self.sync_weights else [])
        return batch, info


def _laid_over(earlier: Info, later: Info) -> Info:
    return {**earlier, **{n: merged_info([earlier.get(n, {}), own]) for n, own in later.items()}}


class Every:
    """Calls `operator` on every `n`th item, and passes the other items on as they are."""

    def __init__(self, n: int, operator: Callable[[Any], Any]) -> None:
        check_operator("Every", operator)
        self.n, self.operator = check_count("n", n), operator
        self.items = 0
        self._state = OperatorState(operator)
        self.__name__ = f"Every({n}, {name_of(operator)})"

    def __call__(self, item: Any) -> Any:
        result = item if (self.items + 1) % self.n else self.operator(item)
        self.items += not isinstance(result, NotReady)  # That item will come again.
        return result

    def get_state(self) -> dict[str, Any]:
        """Returns the count of items, and the operator's own state."""
        state = {"items": self.items, "operator": self._state.get()}
        for notice in self._state.unsaved(self.__name__):
            warn_once(f"This checkpoint will not resume exactly: {notice}")
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restores what `get_state` returned."""
        self.items = state["items"]
        for notice in self._state.set(state["operator"], self.__name__):
            warn_once(notice)


class SyncWeights(OnPolicies):
    """Sends weights and global vars to all workers before each item is fetched, and passes it on.

    Put it after the rollouts and train with `sync_weights=False`, and many updates are sent as one.
    """

    def _on_fetch_start(self) -> None:
        self._send_weights(self.chosen())

    def __call__(self, item: Any) -> Any:
        return item


def train_one_step(trainer: Any, batch: Batch) -> Info:
    """Runs `TrainOneStep` with a trainer's workers and config, and returns `info`."""
    epochs = trainer.config.get("num_sgd_iter", 1)
    size = trainer.config.get("sgd_minibatch_size", 0)
    with trainer.workers.counting():
        return TrainOneStep(trainer.workers, None, epochs, size)(batch)[1]


class ComputeGradients:
    """Computes a batch's gradients on the local worker, and returns `(gradients, count)`."""

    def __init__(self, workers: WorkerSet) -> None:
        self.workers = workers

    def __call__(self, batch: Batch) -> tuple[Any, int]:
        check_sample_batch_type(batch)
        with get_shared_metrics().timers[COMPUTE_GRADS_TIMER]:
            gradients, info = self.workers.local_worker().compute_gradients(batch)
        record_learner_info(info)
        return gradients, step_count(batch.count, count_rows(info, batch) or batch.count)


class AverageGradients:
    """Reduces a list of `(gradients, count)` to their count-weighted mean and total count."""

    def __call__(self, items: Sequence[tuple[Any, int]]) -> tuple[Any, int]:
        if not isinstance(items, list | tuple) or not items:
            raise TypeError(f"Wanted a list of (gradients, count), but got {describe(items)}.")
        pairs = [_as_gradients_and_count(item) for item in items]
        counts = [count for _, count in pairs]
        return _weighted_mean(pairs), step_count(sum(counts), sum(map(agent_steps_of, counts)))


def _weighted_mean(pairs: Sequence[tuple[Any, int]]) -> Any:
    """Averages nested gradients. An entry that some lack is averaged over those that have it."""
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
    """Applies `(gradients, count)` on the local worker, sends the weights, and returns None.

    They go to all workers or, with `update_all=False`, to the one that sent the gradients.
    """

    def __init__(
        self, workers: WorkerSet, policies: Collection[str] | None = None, update_all: bool = True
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
    """Updates target networks every `target_update_freq` steps, and passes its item on.

    It counts sampled steps, or trained ones with `by_steps_trained`. Each update calls
    `update_target` `repeats` times.
    """

    def __init__(
        self,
        workers: WorkerSet,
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
            for policy in self.chosen().values():
                for _ in range(self.repeats):
                    policy.update_target()
            counters[LAST_TARGET_UPDATE_TS] = self._updated_at = now
            counters[NUM_TARGET_UPDATES] += 1
        return item

    def get_state(self) -> dict[str, Any]:
        """Returns the step count at the last update."""
        return {"updated_at": self._updated_at}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restores what `get_state` returned."""
        self._updated_at = state["updated_at"]


class DecayRates(OnPolicies):
    """Multiplies each learning rate by `factor` after every `interval` items, which it passes on.

    The rates are the scalars of `policy.hyper` named `lr` or `*_lr`.
    """

    def __init__(
        self,
        workers: WorkerSet,
        factor: float,
        interval: int,
        policies: Collection[str] | None = None,
    ) -> None:
        super().__init__(workers, policies)
        self.factor, self.interval = factor, check_count("interval", interval)
        self._items = 0
        for policy, name in self._rates():
            if policy.config.get(f"{name}_schedule"):
                raise ConfigError(
                    f"{name!r} has a schedule and would decay too. Set 'lr_decay' to 1."
                )

    def _rates(self) -> list[tuple[Any, str]]:
        """Returns `(policy, name)` for each rate that decays."""
        if self.factor == 1:
            return []
        scalars = ((policy, name) for policy in self.chosen().values() for name in policy.hyper)
        return [(policy, name) for policy, name in scalars if f"_{name}".endswith("_lr")]

    def __call__(self, item: Any = None) -> Any:
        self._items += 1
        if self._items % self.interval == 0:
            self._set_rates()
        return item

    def _set_rates(self) -> None:
        for policy, name in self._rates():
            policy.hyper[name] = policy.config[name] * self.factor ** (self._items // self.interval)

    def get_state(self) -> dict[str, Any]:
        """Returns the number of items that have passed."""
        return {"items": self._items}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restores what `get_state` returned."""
        self._items = state["items"]
        self._set_rates()


class UpdateKL:
    """Adapts each policy's KL penalty to the KL in `info`, or `(batch, info)`, and passes it on."""

    def __init__(self, workers: WorkerSet) -> None:
        self.workers = workers

    def __call__(self, item: Info | tuple[Batch, Info]) -> Any:
        info = item[-1] if isinstance(item, tuple) and item else item
        if not isinstance(info, dict) or isinstance(info, SampleBatch):
            raise TypeError(f"Wanted info or (batch, info), but got {describe(item)}.")
        for name, policy in self.workers.local_worker().policy_map.items():
            update, statistics = getattr(policy, "update_kl", None), info.get(name, {})
            is_stock = getattr(update, "__func__", None) is PPOPolicy.update_kl
            if is_stock and not policy.hyper.value("kl_coeff"):
                continue  # Reading the KL may make the host wait for a GPU.
            if update and (kl := statistics.get(LEARNER_STATS_KEY, {}).get("kl")) is not None:
                update(kl)
            elif name in info and policy.config.get("kl_coeff"):
                raise ConfigError(
                    f"'kl_coeff' is set, so {type(policy).__name__} needs an update_kl method "
                    "and 'kl' among its statistics."
                )
        return item
