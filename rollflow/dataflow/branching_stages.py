"""Stages where a plan forks, and where its branches join."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Collection, Sequence
from typing import Any

from rollflow.core.errors import ConfigError, check_count
from rollflow.dataflow.metrics import MetricsContext, current_metrics, metrics_context, shared_by
from rollflow.dataflow.stage import BufferedItem, RoundWatcher, Stage, restored_items
from rollflow.dataflow.waiting import END, NotReady, Signal, Wait

DRAIN = "*"


class Fork(Stage):
    """Hands each item to every open branch, and stops when one of them falls too far behind."""

    def __init__(self, source: Stage, n: int, max_lag: int) -> None:
        n = check_count("The number of duplicates", n)
        super().__init__(f"duplicate({n})", [source])
        self.max_lag = check_count("max_lag", max_lag)
        self.branches = [Branch(self, index) for index in range(n)]
        self._readers: dict[Stage | None, MetricsContext] = {}
        self._metrics: MetricsContext | None = None
        self._watcher = RoundWatcher(source)

    def bind(self, metrics: MetricsContext, consumer: Stage | None) -> None:
        if consumer in self._readers and self._readers[consumer] is metrics:
            return
        self._readers[consumer] = metrics
        self._metrics = shared_by([m for m in self._readers.values() if m.root is metrics.root])
        super().bind(self._metrics, consumer)

    def laggards(self) -> list[Branch]:
        return [branch for branch in self.branches if len(branch.backlog) >= self.max_lag]

    def produce(self) -> Any:
        with metrics_context(self._metrics) as metrics:
            item = self.inputs[0].pull(self)
        if not isinstance(item, Signal):
            entry = item, metrics.current_actor, self._watcher.began_round()
            for branch in self.branches:
                branch.backlog.append(entry)
        return item


class Branch(Stage):
    """One output of a `Fork`, with the items that it has yet to pass on."""

    has_state = True

    def __init__(self, fork: Fork, index: int) -> None:
        super().__init__(f"branch {index}", [fork])
        self._fork = fork
        self.backlog: deque[BufferedItem] = deque()
        self._rounds = 0

    def rounds(self) -> int:
        return self._rounds

    def is_in_mid_round(self) -> bool:
        return not self.backlog[0][2] if self.backlog else super().is_in_mid_round()

    def produce(self) -> Any:
        fork = self._fork
        if self not in fork.branches:
            return END
        if not self.backlog:
            if behind := fork.laggards():
                names = " and ".join(branch.name for branch in behind)
                what = f"{names} of {fork.name}, which is {fork.max_lag} items behind"
                return NotReady(Wait(what, lambda: bool(self.backlog) or not fork.laggards()))
            item = fork.pull(self)
            if isinstance(item, NotReady):
                fed = Wait(f"the input of {fork.name}", lambda: bool(self.backlog))
                return NotReady(*item.waits, fed, keeps_turn=item.keeps_turn)
            if item is END:
                return END
        item, current_metrics().current_actor, begins_round = self.backlog.popleft()
        self._rounds += begins_round
        return item

    def get_state(self) -> list[Any]:
        return list(self.backlog)

    def set_state(self, state: list[Any]) -> None:
        self.backlog = restored_items(state)

    def close(self) -> None:
        if self in self._fork.branches:
            self._fork.branches.remove(self)
            self.backlog.clear()
            if not self._fork.branches:
                self._fork.close()


class Union(Stage):
    """Takes from its inputs in turn. One that is not ready loses its turn.

    Weights count rounds, so a branch that makes more items of each does not get fewer rounds.
    """

    has_state = True

    def __init__(
        self,
        sources: Sequence[Stage],
        deterministic: bool,
        weights: Sequence[int | str] | None,
        outputs: Collection[int] | None,
        name: str,
    ) -> None:
        super().__init__(name, sources)
        self._deterministic = deterministic
        self._weights = _checked_weights(weights, len(sources), deterministic)
        self._outputs = _checked_outputs(outputs, len(sources))
        self._ended: set[int] = set()
        self._turn = 0
        self._taken = 0
        self._watchers = [RoundWatcher(source) for source in sources]
        self._ahead: set[int] = set()
        self._rounds = 0

    def rounds(self) -> int:
        return self._rounds

    def is_in_mid_round(self) -> bool:
        return self._turn in self._outputs and self.inputs[self._turn].is_in_mid_round()

    def produce(self) -> Any:
        stalled: dict[int, NotReady] = {}
        while len(self._ended) + len(stalled) < len(self.inputs):
            if self._ended and self._ended.issuperset(self._outputs):
                return END
            index = self._turn
            if index in self._ended or index in stalled:
                self._next_turn()
                continue
            item = self.inputs[index].pull(self)
            if item is END:
                self._ended.add(index)
            elif isinstance(item, NotReady):
                if self._deterministic and item.keeps_turn:
                    return item
                stalled[index] = item
                self._next_turn()
            else:
                begins_round = self._watchers[index].began_round()
                self._count(begins_round)
                if index in self._outputs:
                    self._rounds += begins_round
                    return item
                stalled.clear()
        if self._ended.issuperset(self._outputs):
            return END
        return NotReady(*(wait for signal in stalled.values() for wait in signal.waits))

    def _count(self, begins_round: bool) -> None:
        self._taken += begins_round
        weight = self._weights[self._turn]
        if self._taken > weight:
            # A filter dropped the rest of the last round. This one belongs to the next turn.
            self._ahead.add(self._turn)
            self._next_turn()
        elif self._taken == weight and not self.inputs[self._turn].is_in_mid_round():
            self._next_turn()

    def get_state(self) -> dict[str, Any]:
        return {
            "turn": self._turn,
            "taken": self._taken,
            "ahead": sorted(self._ahead),
            "begun": [i for i, watcher in enumerate(self._watchers) if watcher.get_state()],
        }

    def set_state(self, state: Any) -> None:
        self._turn, self._taken = state["turn"] % len(self.inputs), state["taken"]
        self._ahead = set(state.get("ahead", ()))
        for index, watcher in enumerate(self._watchers):
            watcher.set_state(index in state.get("begun", ()))
        self._ended.clear()

    def _next_turn(self) -> None:
        self._turn = (self._turn + 1) % len(self.inputs)
        self._taken = int(self._turn in self._ahead)
        self._ahead.discard(self._turn)


def _checked_weights(
    weights: Sequence[int | str] | None, branches: int, deterministic: bool
) -> list[float]:
    if weights is None:
        return [1] * branches
    if not deterministic:
        raise ConfigError(
            "round_robin_weights needs a fixed order: use mode='round_robin' or deterministic=True."
        )
    if len(weights) != branches:
        raise ConfigError(f"There are {len(weights)} round_robin_weights for {branches} branches.")
    if all(weight == DRAIN for weight in weights):
        raise ConfigError(f"At least one of round_robin_weights must be a number, not {DRAIN!r}.")
    return [
        math.inf if w == DRAIN else check_count("Each of round_robin_weights", w) for w in weights
    ]


def _checked_outputs(outputs: Collection[int] | None, branches: int) -> Collection[int]:
    if outputs is None:
        return range(branches)
    if not outputs or any(index not in range(branches) for index in outputs):
        raise ConfigError(
            f"output_indexes must name some of the branches 0 to {branches - 1}, not {outputs!r}."
        )
    return set(outputs)
