"""The operator that moves a run from task to task."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

from rollflow.core.errors import ConfigError
from rollflow.core.notices import warn_once
from rollflow.core.pickling import digest
from rollflow.core.settings import is_same
from rollflow.dataflow.linear_stages import check_operator
from rollflow.dataflow.operator_state import OperatorState
from rollflow.execution.common import check_is_a_result
from rollflow.execution.metric_ops import ReportingConfig
from rollflow.workers import WorkerSet


class UpdateTask:
    """Starts the run on `first_task`, and then sets the task to `choose(result, task)`.

    It adds the task that a result was sampled on as `task`. After a change, a result's statistics
    still cover episodes of the old task. `choose` is not asked until those have left the window,
    unless `wait` is false.
    """

    def __init__(
        self,
        workers: WorkerSet,
        first_task: Any,
        choose: Callable[[dict[str, Any], Any], Any],
        *,
        wait: bool = True,
    ) -> None:
        check_operator("UpdateTask", choose)
        self.workers, self.choose, self.wait = workers, choose, wait
        self._state = OperatorState(choose)
        self._last_old_episode = -math.inf
        workers.set_task(first_task)
        self._task = workers.task

    def __call__(self, result: dict[str, Any]) -> dict[str, Any]:
        check_is_a_result("UpdateTask", result)
        task, config = self.workers.task, self.workers.local_worker().config
        window = max(
            ReportingConfig.read(config)["metrics_num_episodes_for_smoothing"],
            result["episodes_this_iter"],
        )
        if not _is_same_task(task, self._task):  # Something else has set it.
            before = result["episodes_total"] - result["episodes_this_iter"]
            self._last_old_episode = before + self._under_way(result)
        if not self.wait or result["episodes_total"] - window >= self._last_old_episode:
            chosen = self.choose(result, copy.deepcopy(task))
            if chosen is None:
                raise ConfigError("A curriculum's function must return a task, if only the same.")
            if not _is_same_task(chosen, task):
                self.workers.set_task(chosen)
                self._last_old_episode = result["episodes_total"] + self._under_way(result)
        self._task = self.workers.task
        return result | {"task": task}

    def _under_way(self, result: Mapping[str, Any]) -> int:
        """Returns how many episodes of the old task are yet to be reported."""
        config = self.workers.local_worker().config
        envs = len(self.workers.sampling_workers()) * config.get("num_envs_per_worker", 1)
        # In an asynchronous plan, the fragments in flight were asked for under the old task.
        requests = (
            config.get("max_requests_in_flight_per_worker", 0) if result["episodes_total"] else 0
        )
        ahead = (
            requests and requests * config["rollout_fragment_length"] / result["episode_len_mean"]
        )
        return math.ceil(envs * (1 + ahead))

    def get_state(self) -> dict[str, Any]:
        """Returns how long it has to wait, the task that it last saw, and the state of `choose`."""
        state: dict[str, Any] = {
            "last_old_episode": self._last_old_episode,
            "choose": self._state.get(),
        }
        state["task"] = self._task
        for notice in self._state.unsaved("UpdateTask"):
            warn_once(f"This checkpoint will not resume exactly: {notice}")
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restores what `get_state` returned."""
        self._last_old_episode, self._task = state["last_old_episode"], state["task"]
        for notice in self._state.set(state["choose"], "UpdateTask"):
            warn_once(notice)


def _is_same_task(first: Any, second: Any) -> bool:
    """Compares by content, since a task is copied, and its class may have no `__eq__`."""
    return is_same(first, second) or digest(first)[0] == digest(second)[0]
