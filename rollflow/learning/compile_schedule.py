"""When a learner compiles. It counts steps, never seconds, so that a seed gives one result."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from rollflow.core.notices import warn_once
from rollflow.core.settings import Config

# About what it takes to win back the time that compiling costs.
EAGER_STEPS = {"torch": 10_000, "tf2": 100}
MOST_COMPILATIONS = 12
_MOST_SIZES_COMPILED_AT_ONCE = 3


def say_it_runs_eagerly(reason: str) -> None:
    warn_once(f"The learner runs eagerly, which is slower: {reason}.")


def why_compiling_failed(error: Exception) -> str:
    reason = str(error).strip().partition("\n")[0][:300]
    return f"compiling failed ({type(error).__name__}: {reason})"


class CompileSchedule:
    """A compiled step serves one minibatch size, so each size earns its own."""

    def __init__(self, config: Config) -> None:
        self._setting = config["compile"]
        self._patience = EAGER_STEPS[config["framework"]]
        self._eager_steps: Counter[int] = Counter()
        self._due: set[int] = set()

    def is_due(self, size: int, is_remainder: bool) -> bool:
        """Whether the next step, of `size` rows, should be a compiled one."""
        if self._setting is False:
            return False
        if size not in self._due:
            has_room = len(self._due) < _MOST_SIZES_COMPILED_AT_ONCE
            at_once = self._setting is True and has_room and not is_remainder
            if not at_once and self._eager_steps[size] < self._patience:
                self._eager_steps[size] += 1
                return False
            self._due.add(size)
        return True

    def get_state(self) -> dict[str, Any]:
        return {
            "eager_steps": sorted(map(list, self._eager_steps.items())),
            "due": sorted(self._due),
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._eager_steps = Counter(dict(state["eager_steps"]))
        self._due = set(state["due"])
