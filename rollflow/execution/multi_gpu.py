"""Training on several devices, and reducing what their towers report."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from rollflow.batches import DEFAULT_POLICY_ID
from rollflow.core.arrays import to_numpy
from rollflow.core.errors import ConfigError, check_count, suggest
from rollflow.execution.common import Info
from rollflow.execution.train_ops import TrainOneStep
from rollflow.learning.placement import Placement
from rollflow.learning.statistics import TD_ERROR, learner_info, reduce_statistic
from rollflow.workers import WorkerSet


class MultiGPUTrainOneStep(TrainOneStep):
    """A `TrainOneStep` that gives each policy a tower on each of `num_gpus` devices.

    A batch is loaded onto each device once, and each minibatch is shared among the towers.
    With `shuffle_sequences` false, every epoch takes the rows in the batch's order.
    """

    def __init__(
        self,
        workers: WorkerSet,
        *,
        sgd_minibatch_size: int,
        num_sgd_iter: int,
        num_gpus: float,
        _fake_gpus: bool = False,
        shuffle_sequences: bool = True,
        policies: Collection[str] | None = None,
        objective: str | None = None,
    ) -> None:
        super().__init__(workers, policies, num_sgd_iter, sgd_minibatch_size, objective=objective)
        self.shuffle = shuffle_sequences
        place_policies(self.chosen(), num_gpus, _fake_gpus, self.sgd_minibatch_size)


def place_policies(
    policies: Mapping[str, Any], num_gpus: float, fake: bool, minibatch_size: int
) -> None:
    """Moves policies to `num_gpus` devices. Refuses one that its config has put on others."""
    placement = Placement.of(num_gpus, fake)
    placement.check_minibatch(minibatch_size)
    for name, policy in policies.items():
        if policy.placement.gpus and policy.placement != placement:
            raise ConfigError(
                f"The plan asks for {placement}, but the policy {name!r} is on {policy.placement}. "
                "Pass on the config's 'num_gpus' and '_fake_gpus'."
            )
        policy.use_devices(num_gpus, fake)


class TrainTFMultiGPU(MultiGPUTrainOneStep):
    """RLlib's older name for `MultiGPUTrainOneStep`. It ignores the keywords that it adds."""

    def __init__(
        self,
        workers: WorkerSet,
        *,
        rollout_fragment_length: int | None = None,
        num_envs_per_worker: int | None = None,
        train_batch_size: int | None = None,
        framework: str | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__(workers, **arguments)


def all_tower_reduce(
    path: str | Sequence[Any], *values: Any, rows: Sequence[int] | None = None
) -> Any:
    """Reduces the towers' `values` of a statistic to one. `path` is its name or its `tree` path.

    `td_error` is joined, and so stays per row. `min_*` and `max_*` take the extreme, and the rest
    a mean weighted by `rows`. A NaN or None is skipped.
    """
    name = path if isinstance(path, str) else str(path[-1]) if len(path) else ""
    rows = [1] * len(values) if rows is None else rows
    if len(rows) != len(values):
        raise ValueError(f"{name!r} has {len(values)} towers' values, but rows for {len(rows)}.")
    known = [(value, n) for value, n in zip(values, rows, strict=True) if value is not None]
    if not known:
        return None
    if name == TD_ERROR:
        if len(known) < len(values):
            raise ValueError("Some towers have no td_error, so the others' rows would be shifted.")
        return np.concatenate([np.atleast_1d(to_numpy(value)) for value in values])
    arrays = [np.asarray(value) for value, _ in known]
    if any(array.dtype.kind not in "biuf" for array in arrays):
        return known[-1][0]
    each = [reduce_statistic(name, array.ravel(), [1] * array.size) for array in arrays]
    return reduce_statistic(name, each, [n for _, n in known])


class LearnerInfoBuilder:
    """Collects what updates return, for an SGD loop of your own, and makes one `info` of it."""

    def __init__(self, num_devices: int = 1) -> None:
        self.num_devices = check_count("num_devices", num_devices, least=0) or 1
        self._updates: defaultdict[str, list[tuple[Mapping[str, Any], int]]] = defaultdict(list)

    def add_learn_on_batch_results(
        self,
        results: Mapping[str, Any],
        policy_id: str = DEFAULT_POLICY_ID,
        rows: int | Sequence[int] = 1,
    ) -> None:
        """Adds one update's statistics, or each tower's under `tower_0`, `tower_1` and so on.

        `rows` weights them: how many the update had, or how many each tower had.
        """
        names = [f"tower_{index}" for index in range(self.num_devices)]
        for key in results:
            if str(key).removeprefix("tower_").isdigit() and key not in names:
                raise ValueError(f"{key} is beyond num_devices. {suggest(key, names)}")
        towers = [results[name] for name in names if name in results]
        each = None if isinstance(rows, int | np.integer) else list(rows)
        if towers:
            rest = {key: value for key, value in results.items() if key not in names}
            results = {**_reduced("", towers, each), **rest}
        self._updates[policy_id].append((results, int(np.sum(rows))))

    def add_learn_on_batch_results_multi_agent(
        self, all_policies_results: Mapping[str, Any], rows: int = 1
    ) -> None:
        """Adds one update's statistics for each policy id."""
        for policy_id, results in all_policies_results.items():
            self.add_learn_on_batch_results(results, policy_id, rows)

    def finalize(self) -> Info:
        """Returns the `info` of all that was added, with `td_error`s joined, and starts anew."""
        info = {}
        for policy_id, added in self._updates.items():
            updates, rows = zip(*added, strict=True)
            plain = [{k: v for k, v in update.items() if k != TD_ERROR} for update in updates]
            info[policy_id] = learner_info(plain, [np.arange(count) for count in rows])
            errors = all_tower_reduce(TD_ERROR, *(update.get(TD_ERROR) for update in updates))
            if errors is not None:
                info[policy_id][TD_ERROR] = errors
        self._updates.clear()
        return info


def _reduced(name: str, towers: Sequence[Any], rows: Sequence[int] | None) -> Any:
    if not any(isinstance(tower, Mapping) for tower in towers):
        return all_tower_reduce(name, *towers, rows=rows)
    keys = dict.fromkeys(key for tower in towers for key in tower or ())
    return {key: _reduced(str(key), [(t or {}).get(key) for t in towers], rows) for key in keys}
