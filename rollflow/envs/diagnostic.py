"""Small environments whose right answers are known, for testing plans and policies."""

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rollflow.envs.spaces import SpaceLayout


class CountingEnv(gymnasium.Env):
    """An environment that observes `[episode number, step number]` and pays the step number.

    Episodes last `length` steps (3). They terminate, or with `truncate` hit a time limit.
    """

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        config = config or {}
        self.metadata = {"render_modes": []}
        self.observation_space = spaces.Box(0, np.inf, (2,), np.float32)
        self.action_space = spaces.Discrete(2)
        self._length = config.get("length", 3)
        self._truncate = config.get("truncate", False)
        self._episode = -1
        self._step = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Starts an episode, and returns `(obs, info)`."""
        self._episode += 1
        self._step = 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Takes `action`, and returns `(obs, reward, terminated, truncated, info)`."""
        self._step += 1
        over = self._step >= self._length
        ends = (over and not self._truncate, over and self._truncate)
        return self._observe(), float(self._step), *ends, {"step": self._step}

    def _observe(self) -> np.ndarray:
        return np.array([self._episode, self._step], np.float32)


class SparseGridEnv(gymnasium.Env):
    """A walk from one corner of a square of `size` (7) cells to the other, which alone pays: 1.

    Each cell shows 0 if it is empty, 1 for the walker or 2 for the goal. The actions are up, down,
    left and right. Episodes are cut off after `length` (50) steps.
    """

    _MOVES = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)])

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        self._size, self._length = (config or {}).get("size", 7), (config or {}).get("length", 50)
        self.observation_space = spaces.MultiDiscrete(np.full((self._size, self._size), 3))
        self.action_space = spaces.Discrete(4)
        self._at, self._step = np.zeros(2, np.int64), 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Starts an episode, and returns `(obs, info)`."""
        self._at, self._step = np.zeros(2, np.int64), 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Takes `action`, and returns `(obs, reward, terminated, truncated, info)`."""
        self._at = (self._at + self._MOVES[action]).clip(0, self._size - 1)
        self._step += 1
        arrived = bool(self._at.min() == self._size - 1)
        cut_off = self._step >= self._length and not arrived
        return self._observe(), float(arrived), arrived, cut_off, {}

    def _observe(self) -> np.ndarray:
        grid = np.zeros((self._size, self._size), np.int64)
        grid[-1, -1] = 2
        grid[tuple(self._at)] = 1
        return grid


class MatchingEnv(gymnasium.Env):
    """An environment that shows a random value of `space`, and pays up to 1 for acting the same.

    `space` is `Discrete(4)` by default. Episodes last one step. An action outside the space raises.
    """

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        space = copy.deepcopy((config or {}).get("space", spaces.Discrete(4)))
        self.observation_space = self.action_space = space
        self._layout = SpaceLayout(space)
        self._shown: Any = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Starts an episode, and returns `(obs, info)`."""
        if seed is not None:
            self.observation_space.seed(seed)
        self._shown = self.observation_space.sample()
        return self._shown, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Takes `action`, and returns `(obs, reward, terminated, truncated, info)`."""
        if not self.action_space.contains(action):
            raise ValueError(f"The action {action!r} is outside {self.action_space}.")
        pairs = zip(self._layout.flatten(self._shown), self._layout.flatten(action), strict=True)
        errors = [np.minimum(np.abs(np.subtract(shown, acted)), 1).mean() for shown, acted in pairs]
        return self._shown, 1 - float(np.mean(errors)), True, False, {}
