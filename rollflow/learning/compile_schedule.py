"""Decides when an updater starts to compile its steps."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from rollflow.core.settings import Config

# About as many steps as it takes to win back the time that compiling costs.
EAGER_STEPS = {"native": 300, "cuda_graph": 300, "torch": 10_000, "tf2": 100}
MOST_COMPILATIONS = 12
_MOST_SIZES_COMPILED_AT_ONCE = 3


class CompileSchedule:
    """Counts the eager steps of each minibatch size, since a compiled step serves only one size.

    It counts steps and never seconds, so that a seed gives one result.
    """

    def __init__(self, config: Config) -> None:
        self.setting = config["compile"]
        self.patience = EAGER_STEPS[config["framework"]]
        self._steps = 0
        self._eager_steps: Counter[int] = Counter()
        self._due: set[int] = set()

    def is_due(self, size: int, full_size: int) -> bool:
        """Whether the next step, of `size` rows, should be a compiled one.

        An epoch's last minibatch, if it is short of `full_size`, is never compiled at once.
        """
        if self.setting is False:
            return False
        self._steps += 1
        if size not in self._due:
            has_room = len(self._due) < _MOST_SIZES_COMPILED_AT_ONCE
            at_once = self.setting is True and has_room and size >= full_size
            if not at_once and self._eager_steps[size] < self.patience:
                self._eager_steps[size] += 1
                return False
            self._due.add(size)
        return True

    @property
    def has_begun(self) -> bool:
        """Whether a step of any size has been due."""
        return bool(self._due) and self.setting is not False

    @property
    def has_earned_inductor(self) -> bool:
        """Whether a GPU's kernels should be fused by now, and not only be put in CUDA graphs."""
        return self.setting is True or self._steps >= EAGER_STEPS["torch"]

    def is_compiled(self, size: int) -> bool:
        """Whether steps of this size have been due before."""
        return size in self._due and self.setting is not False

    def is_time_to_start(self, size: int) -> bool:
        """Whether a compiler that works beside training should start after this eager step."""
        return self._eager_steps[size] == self.patience // 3 and self.setting is not False

    def get_state(self) -> dict[str, Any]:
        return {
            "eager_steps": sorted(map(list, self._eager_steps.items())),
            "due": sorted(self._due),
            "steps": self._steps,
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._eager_steps = Counter(dict(state["eager_steps"]))
        self._due, self._steps = set(state["due"]), state.get("steps", 0)
