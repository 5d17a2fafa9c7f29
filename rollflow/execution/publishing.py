"""Operators for a learner that runs without pause, and publishes its weights on intervals."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from rollflow.core.errors import check_count
from rollflow.core.settings import Config
from rollflow.dataflow import LocalIterator
from rollflow.dataflow.stage import Stage
from rollflow.execution.common import OnPolicies, get_global_vars, get_shared_metrics
from rollflow.execution.metric_ops import StandardMetricsReporting
from rollflow.policies.policy import Policy
from rollflow.workers import WorkerSet

TRAINING_STEP = "training_step"


class Publish(OnPolicies):
    """For `filter`: counts updates in `info["training_step"]`, and is true when it sends weights.

    Every `interval` updates it refreshes the target networks and sends the weights. It also sends
    them after the update numbered `last`, and for an item that is None, which is not counted.
    """

    def __init__(
        self,
        workers: WorkerSet,
        interval: int,
        last: int | None = None,
        policies: Collection[str] | None = None,
    ) -> None:
        super().__init__(workers, policies)
        self._interval, self._last = check_count("interval", interval), last
        self._updates = 0

    def __call__(self, update: Any) -> bool:
        if update is not None:
            self._updates += 1
        get_shared_metrics().info[TRAINING_STEP] = self._updates
        if update is not None and self._updates % self._interval == 0:
            for policy in self.chosen().values():
                if type(policy).update_target is not Policy.update_target:
                    policy.update_target()
        elif update is not None and self._updates != self._last:
            return False
        self.workers.sync_weights(list(self.chosen()), get_global_vars())
        return True

    def get_state(self) -> dict[str, Any]:
        """Returns the number of updates."""
        return {"updates": self._updates}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restores what `get_state` returned."""
        self._updates = state["updates"]


def ReportUntilDone(
    published: LocalIterator[Any], workers: WorkerSet, config: Config, stop: Callable[[], bool]
) -> LocalIterator[dict[str, Any]]:
    """`StandardMetricsReporting` for what `Publish` lets through, with `done` in each result.

    That is true if `stop()` is, or after `config["training_steps"]` updates. From those on,
    results come without any more training.
    """
    limit = _UpdateLimit(published.stage, config.get("training_steps") or math.inf)

    def report_done(result: dict[str, Any]) -> dict[str, Any]:
        return result | {"done": stop() or limit.is_reached()}

    limited: LocalIterator[Any] = LocalIterator(limit, published.shared_metrics)
    return StandardMetricsReporting(limited, workers, config).for_each(report_done)


class _UpdateLimit(Stage):
    """Gives None in place of pulling its input, once `Publish` has counted `most` updates."""

    def __init__(self, source: Stage, most: float) -> None:
        super().__init__("training_steps", [source])
        self._most = most

    def is_reached(self) -> bool:
        return get_shared_metrics().info.get(TRAINING_STEP, 0) >= self._most

    def produce(self) -> Any:
        return None if self.is_reached() else self.inputs[0].pull(self)
