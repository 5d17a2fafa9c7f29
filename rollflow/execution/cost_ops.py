"""Operators that hold a `CPPOPolicy` to a limit on its cost (Stooke et al. 2020)."""

import contextlib
import copy
import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from rollflow.batches import Batch, SampleBatch
from rollflow.core.errors import ConfigError, check_choice, check_count
from rollflow.core.notices import warn_once
from rollflow.execution.common import OnPolicies, get_shared_metrics, record_info, rows_for
from rollflow.policies.methods.cppo import (
    COST_BALANCE,
    COST_MULTIPLIER,
    COST_PROBE,
    COSTS,
    LARGEST_MULTIPLIER,
    REWARD_PROBE,
    cppo_loss,
)
from rollflow.workers import WorkerSet

EPISODE_COST_MEAN = "episode_cost_mean"
_STREAM = (SampleBatch.WORKER_INDEX, SampleBatch.ENV_ID, SampleBatch.AGENT_INDEX)


class PIDController:
    """A PID controller that takes a cost and returns a multiplier from 0 to `largest`.

    `kp`, `ki` and `kd` are the gains on the cost's excess over `limit`, on its sum from `initial`,
    and on its rise over `delay` calls. `smoothing` is the share of P and D that a call keeps.
    """

    def __init__(
        self,
        limit: float,
        kp: float,
        ki: float,
        kd: float = 0.0,
        *,
        delay: int = 1,
        smoothing: float = 0.0,
        initial: float = 0.0,
        largest: float = math.inf,
    ) -> None:
        if min(kp, ki, kd, initial) < 0 or not 0 <= smoothing < 1:
            raise ConfigError(
                "The gains and initial must be 0 or more, and smoothing from 0 to below 1."
            )
        self.limit, self.kp, self.ki, self.kd = limit, kp, ki, kd
        self.smoothing, self.largest = smoothing, largest
        self.p, self.i, self.d = 0.0, initial, 0.0
        self._smoothed: deque[float] = deque(maxlen=check_count("delay", delay))

    def __call__(self, cost: float) -> float:
        # It starts at the first cost. From 0, the first step would look like a steep rise.
        earlier, kept, error = self._smoothed or [cost], self.smoothing, cost - self.limit
        smoothed = kept * earlier[-1] + (1 - kept) * cost
        self.p = kept * self.p + (1 - kept) * error
        self.i = min(max(self.i + self.ki * error, 0.0), self.largest)
        self.d = max(smoothed - earlier[0], 0.0)
        self._smoothed.append(smoothed)
        return min(max(self.kp * self.p + self.i + self.kd * self.d, 0.0), self.largest)

    def get_state(self) -> dict[str, Any]:
        """Returns the three terms and the latest smoothed costs."""
        return {"terms": [self.p, self.i, self.d], "smoothed": list(self._smoothed)}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restores what `get_state` returned."""
        self.p, self.i, self.d = state["terms"]
        self._smoothed = deque(state["smoothed"], self._smoothed.maxlen)


class _OnConstrained(OnPolicies):
    def __init__(self, workers: WorkerSet, policies: Collection[str] | None) -> None:
        super().__init__(workers, policies)
        for name, policy in self.chosen_for_good().items():
            if COST_MULTIPLIER not in policy.hyper:
                raise ConfigError(
                    f"{type(self).__name__} needs a CPPOPolicy, but {name!r} is a "
                    f"{type(policy).__name__}."
                )


class UpdateCostMultiplier(_OnConstrained):
    """Steers each policy's multiplier by the episodes that a batch ends, and passes it on.

    `settings` are `PIDController`'s, in units of `cost_scale`. The reported mean cost covers the
    latest `history` episodes.
    """

    def __init__(
        self,
        workers: WorkerSet,
        cost_limit: float,
        policies: Collection[str] | None = None,
        history: int = 100,
        **settings: Any,
    ) -> None:
        super().__init__(workers, policies)
        self.controllers = {
            name: PIDController(
                cost_limit / policy.config["cost_scale"],
                **{"kp": 1.0, "ki": 0.1, **settings},
                largest=LARGEST_MULTIPLIER[policy.config["cost_objective"]],
            )
            for name, policy in self.chosen().items()
        }
        self._under_way: defaultdict[str, dict[Any, tuple[int, float]]] = defaultdict(dict)
        self._latest: dict[str, float] = {}
        self._history: deque[float] = deque(maxlen=check_count("history", history))

    def __call__(self, batch: Batch) -> Batch:
        for name, rows in rows_for(self.controllers, batch).items():
            policy, pid = self.chosen()[name], self.controllers[name]
            if ended := self._episode_costs(rows, self._under_way[name]):
                self._latest[name] = float(np.mean(ended))
                self._history += ended
            cost = self._latest.get(name, math.nan)
            multiplier = pid.i if math.isnan(cost) else pid(cost / policy.config["cost_scale"])
            policy.hyper[COST_MULTIPLIER] = multiplier
            stats = {"batch_cost_mean": cost, "pid_p": pid.p, "pid_i": pid.i, "pid_d": pid.d}
            record_info("cost", {name: stats})
        mean = float(np.mean(self._history)) if self._history else math.nan
        for metrics in get_shared_metrics().lineage():
            metrics.info[EPISODE_COST_MEAN] = mean
        return batch

    @staticmethod
    def _episode_costs(rows: SampleBatch, under_way: dict[Any, tuple[int, float]]) -> list[float]:
        """Returns the total costs of the episodes that end in `rows`, and updates `under_way`."""
        lasts = np.flatnonzero(rows.segment_ends())
        sums = np.add.reduceat(rows[COSTS].astype(np.float64), np.append(0, lasts[:-1] + 1))
        ended, dones = [], rows[SampleBatch.DONES]
        for last, cost in zip(lasts.tolist(), sums.tolist(), strict=True):
            stream = tuple(rows[name].item(last) for name in _STREAM if name in rows)
            episode = rows[SampleBatch.EPS_ID].item(last)
            earlier, so_far = under_way.pop(stream, (episode, 0.0))
            cost += so_far if earlier == episode else 0.0
            if dones[last]:
                ended.append(cost)
            else:
                under_way[stream] = episode, cost
        return ended

    def get_state(self) -> dict[str, Any]:
        """Returns the controllers, and the costs of running and recent episodes."""
        return {
            "controllers": {name: pid.get_state() for name, pid in self.controllers.items()},
            "under_way": copy.deepcopy(dict(self._under_way)),
            "latest": dict(self._latest),
            "history": list(self._history),
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restores what `get_state` returned."""
        for name in self.controllers.keys() & state["controllers"].keys():
            self.controllers[name].set_state(state["controllers"][name])
        self._under_way = defaultdict(dict, copy.deepcopy(state["under_way"]))
        self._latest = dict(state["latest"])
        self._history = deque(state["history"], self._history.maxlen)


class BalanceCostAndReward(_OnConstrained):
    """Adapts β, which scales the cost's objective to the reward's, and passes its batch on.

    β follows the ratio of the two objectives' unclipped gradient norms, or with `by="kl"` of how
    far an epoch on each alone would move the policy. Those epochs are undone.
    """

    def __init__(
        self,
        workers: WorkerSet,
        by: str = "gradient",
        sgd_minibatch_size: int = 0,
        policies: Collection[str] | None = None,
    ) -> None:
        super().__init__(workers, policies)
        check_choice("The way to balance", by, ("gradient", "kl"))
        self.by = by
        self.sgd_minibatch_size = check_count("sgd_minibatch_size", sgd_minibatch_size, least=0)

    def __call__(self, batch: Batch) -> Batch:
        measure = self._gradient_norm if self.by == "gradient" else self._kl_of_an_epoch
        for name, rows in rows_for(self.chosen(), batch).items():
            policy, sizes = self.chosen()[name], []
            for probe in (REWARD_PROBE, COST_PROBE):
                with _probing(policy, probe):
                    sizes.append(measure(policy, rows))
            raw = sizes[0] / max(sizes[1], 1e-8)
            self._check(name, policy, *sizes)
            beta = 0.9 * policy.hyper.value(COST_BALANCE) + 0.1 * min(max(raw, 0.1), 10)
            policy.hyper[COST_BALANCE] = beta
            record_info("balance", {name: {"raw": raw, "reward": sizes[0], "cost": sizes[1]}})
        return batch

    def _check(self, name: str, policy: Any, of_reward: float, of_cost: float) -> None:
        if of_reward == of_cost > 0 and type(policy).loss is not cppo_loss:
            raise ConfigError(
                f"The loss of {name!r} does not heed hyper[{REWARD_PROBE!r}] and "
                f"hyper[{COST_PROBE!r}], so it cannot be balanced. Set 'cost_balance' to None."
            )
        if policy.hyper.value(COST_BALANCE) > 8 and of_reward > 10 * of_cost:
            warn_once(
                f"The rewards of {name!r} outweigh its costs by more than β makes up for, so "
                "it may stay over its limit. Set 'normalize_rewards', or lower 'cost_scale'."
            )

    def get_state(self) -> dict[str, float]:
        """Returns each policy's β."""
        return {name: policy.hyper.value(COST_BALANCE) for name, policy in self.chosen().items()}

    def set_state(self, state: Mapping[str, float]) -> None:
        """Restores what `get_state` returned."""
        for name, policy in self.chosen().items():
            policy.hyper[COST_BALANCE] = state.get(name, 1.0)

    @staticmethod
    def _gradient_norm(policy: Any, rows: SampleBatch) -> float:
        gradients = policy.compute_gradients(rows)[0].values()
        return math.sqrt(sum(np.square(part, dtype=np.float64).sum() for part in gradients))

    def _kl_of_an_epoch(self, policy: Any, rows: SampleBatch) -> float:
        before = policy.compute_outputs(rows)[0]
        policy.load_batch_into_buffer(rows)
        policy.learn_epochs(1, self.sgd_minibatch_size)
        after = policy.compute_outputs(rows)[0]
        return float(np.mean(policy.kl_between(before, after)))


@contextlib.contextmanager
def _probing(policy: Any, probe: str) -> Iterator[None]:
    """Sets `hyper[probe]` for a block, and then undoes all that the block did to the policy."""
    with policy.lock:
        saved = copy.deepcopy(policy.get_state())  # Or an optimizer's moments might be shared.
        policy.hyper[probe] = 1
        try:
            yield
        finally:
            policy.set_state(saved)
