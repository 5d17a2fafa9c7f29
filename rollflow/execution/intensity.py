"""Holding the ratio of replayed to sampled steps, whichever branch is the faster."""

import math
from collections.abc import Callable
from typing import Any

from rollflow.batches.sample_batch import is_batch
from rollflow.core.errors import ConfigError, check_count
from rollflow.dataflow import LocalIterator, NotReady
from rollflow.dataflow.metrics import current_metrics
from rollflow.dataflow.stage import RoundWatcher, Stage
from rollflow.dataflow.waiting import Signal, Wait
from rollflow.execution.common import STEPS_SAMPLED_COUNTER
from rollflow.execution.sharded_replay import AwaitsSamples


class TrainingIntensity:
    """Holds a plan to `ratio` replayed steps for each sampled one. None sets no limit.

    Pass one branch's batches through `sampled` and the other's through `replayed`. Steps from
    before the first replay do not count.
    """

    def __init__(self, ratio: float | None, slack: int = 0) -> None:
        if ratio is not None and not (isinstance(ratio, int | float) and 0 < ratio < math.inf):
            raise ConfigError(f"training_intensity must be above 0, or None, not {ratio!r}.")
        self.ratio = ratio
        self._slack = check_count("slack", slack, least=0)
        self.owed = 0.0
        self.has_begun = False

    def sampled(self, batches: LocalIterator[Any]) -> LocalIterator[Any]:
        """Returns the sampling branch, which pauses when it is over `slack` steps ahead."""

        def is_open() -> bool:
            return not self.has_begun or self.owed <= self._slack * (self.ratio or 0)

        def count(steps: int) -> None:
            carried = self.owed if self.has_begun else 0
            self.owed = carried + (self.ratio or 0) * steps

        return self._gated(batches, "sampled", Wait("replay to catch up", is_open), count)

    def replayed(self, batches: LocalIterator[Any]) -> LocalIterator[Any]:
        """Returns the replaying branch, which pauses when it is ahead of the ratio."""

        def count(steps: int) -> None:
            self.owed, self.has_begun = self.owed - steps, True

        return self._gated(batches, "replayed", Wait("more samples", lambda: self.owed > 0), count)

    def _gated(
        self, batches: LocalIterator[Any], name: str, wait: Wait, count: Callable[[int], None]
    ) -> LocalIterator[Any]:
        if self.ratio is None:
            return batches
        return LocalIterator(_Gate(self, name, batches.stage, wait, count), batches.shared_metrics)


class _Gate(Stage):
    """Pauses a branch. It checks before it pulls, so a synchronous plan never works ahead."""

    has_state = True

    def __init__(
        self,
        owner: TrainingIntensity,
        name: str,
        source: Stage,
        wait: Wait,
        count: Callable[[int], None],
    ) -> None:
        super().__init__(f"TrainingIntensity.{name}", [source])
        self._owner, self._wait, self._count = owner, wait, count
        self._is_in_a_round = False
        self._watcher = RoundWatcher(source)
        self._newly_sampled = 0
        self._steps_left = math.inf

    def produce(self) -> Any:
        if not (self._is_in_a_round or self._wait.is_over()):
            return NotReady(self._wait)
        counters = current_metrics().counters
        before = counters[STEPS_SAMPLED_COUNTER]
        item = self.inputs[0].pull(self)
        self._newly_sampled += counters[STEPS_SAMPLED_COUNTER] - before
        self._is_in_a_round = isinstance(item, NotReady) and item.keeps_turn
        if isinstance(item, NotReady) and any(isinstance(w, AwaitsSamples) for w in item.waits):
            self._owner.has_begun = False  # Emptied buffers could never catch up.
        if isinstance(item, Signal):
            return item
        if steps := self._steps_of(item if is_batch(item) else item[-1]):
            self._count(steps)
        return item

    def _steps_of(self, batch: Any) -> int:
        """Returns the steps to count. Batches made from one sample count up to its steps in all."""
        steps = batch.count
        if self._watcher.began_round():
            self._steps_left, self._newly_sampled = self._newly_sampled or math.inf, 0
        else:
            steps = min(steps, self._steps_left)
        self._steps_left = max(self._steps_left - steps, 0)
        return steps

    def get_state(self) -> dict[str, Any]:
        return {
            "owed": self._owner.owed,
            "has_begun": self._owner.has_begun,
            "round": [self._watcher.get_state(), self._newly_sampled, self._steps_left],
        }

    def set_state(self, state: Any) -> None:
        self._owner.owed, self._owner.has_begun = state["owed"], state["has_begun"]
        begun, self._newly_sampled, self._steps_left = state.get("round", [False, 0, math.inf])
        self._watcher.set_state(begun)
        self._is_in_a_round = False
