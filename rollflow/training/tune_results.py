"""Results in the form that Tune needs, to wait for a late metric and to pass over a NaN."""

import math
from collections.abc import Mapping
from typing import Any


class TuneResult(dict[str, Any]):
    """A result that gives NaN for any flat key in the `awaited` groups.

    Tune ends a sweep at a result without its metric, and does not tell a trial which that is. It
    looks in a flattened copy, which keeps this type.
    """

    awaited: tuple[str, ...] = ()

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or self._is_awaited(key)

    def __missing__(self, key: str) -> float:
        if not self._is_awaited(key):
            raise KeyError(key)
        return Score(math.nan)

    def _is_awaited(self, key: object) -> bool:
        return isinstance(key, str) and key.startswith(self.awaited)

    def copy(self) -> "TuneResult":
        return for_tune(self, self.awaited)


class Score(float):
    """A number that both `min` and `max` prefer to a NaN.

    With those two, Tune finds a result's best checkpoint and a trial's best score. Among plain
    floats they would give a NaN that came first.
    """

    def __gt__(self, other: float) -> bool:
        return self._replaces(other) or super().__gt__(other)

    def __lt__(self, other: float) -> bool:
        return self._replaces(other) or super().__lt__(other)

    def _replaces(self, other: float) -> bool:
        return isinstance(other, Score) and math.isnan(other) and not math.isnan(self)


def for_tune(result: Mapping[str, Any], awaited: tuple[str, ...]) -> TuneResult:
    """Returns `result` as a `TuneResult`, with a `Score` for each number that may be NaN."""
    converted = TuneResult(result)
    converted.awaited = awaited
    for key, value in result.items():
        if key.startswith(_MAY_BE_NAN):
            converted[key] = _as_scores(value)
    return converted


_MAY_BE_NAN = ("episode_", "policy_reward_", "custom_metrics", "evaluation", "latest_evaluation")


def _as_scores(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_scores(part) for key, part in value.items()}
    return Score(value) if isinstance(value, float) else value
