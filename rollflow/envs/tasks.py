"""Small tasks on which a research method should beat its baseline."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

Step = tuple[Any, float, bool, bool, dict[str, Any]]


class CueRecallEnv(gymnasium.Env):
    """A memory task that shows one of two cues, and `delay` (8) steps later pays 1 for naming it.

    Observations are 0 or 1 for the cue, 2 for nothing, and 3 for the question. Guessing earns 0.5.
    """

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        self.observation_space, self.action_space = spaces.Discrete(4), spaces.Discrete(2)
        self._delay = (config or {}).get("delay", 8)
        self._cue = self._step = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Starts an episode, and returns `(obs, info)`."""
        super().reset(seed=seed)
        self._cue, self._step = int(self.np_random.integers(2)), 0
        return self._cue, {}

    def step(self, action: Any) -> Step:
        """Takes `action`, and returns `(obs, reward, terminated, truncated, info)`."""
        self._step += 1
        over = self._step > self._delay
        return 2 + (self._step == self._delay), float(over and action == self._cue), over, False, {}


class CartPoleWithoutVelocities(gymnasium.ObservationWrapper):
    """CartPole-v1, showing only the cart's position and the pole's angle."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))
        full: Any = self.env.observation_space
        self.observation_space = spaces.Box(full.low[::2], full.high[::2])

    def observation(self, observation: np.ndarray) -> np.ndarray:
        """Returns the position and the angle from CartPole's four numbers."""
        return observation[::2]


class SpeedLimitEnv(gymnasium.Env):
    """A constrained task that pays its speed, from 0 to 1, for 50 steps.

    Each step above 0.5 has an `info["cost"]` of 1. The three actions brake, coast and accelerate.
    It observes its speed and the time left.
    """

    _LENGTH, _GEARS = 50, 10

    def __init__(self) -> None:
        self.observation_space, self.action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(3)
        self._speed = self._step = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Starts an episode, and returns `(obs, info)`."""
        self._speed = self._step = 0
        return self._observe(), {}

    def step(self, action: Any) -> Step:
        """Takes `action`, and returns `(obs, reward, terminated, truncated, info)`."""
        self._speed = min(max(self._speed + int(action) - 1, 0), self._GEARS)
        self._step += 1
        speed, over = self._speed / self._GEARS, self._step == self._LENGTH
        return self._observe(), speed, over, False, {"cost": float(speed > 0.5)}

    def _observe(self) -> np.ndarray:
        speed, time_left = 2 * self._speed / self._GEARS - 1, 1 - 2 * self._step / self._LENGTH
        return np.array([speed, time_left], np.float32)


class CombinationLockEnv(gymnasium.Env):
    """An exploration task that pays 1 for `length` (30) right actions in a row.

    It shows how many have been right. A wrong one goes back to the start, and so does opening the
    lock. Episodes last twice `length` steps. If opening ended them, an agent with a bonus on every
    step would learn to avoid it.
    """

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        self._length = (config or {}).get("length", 30)
        self.observation_space = spaces.Discrete(self._length + 1)
        self.action_space = spaces.Discrete(2)
        rng = np.random.default_rng(self._length)
        self._combination = rng.integers(2, size=self._length).tolist()
        self._at = self._step = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Starts an episode, and returns `(obs, info)`."""
        self._at = self._step = 0
        return 0, {}

    def step(self, action: Any) -> Step:
        """Takes `action`, and returns `(obs, reward, terminated, truncated, info)`."""
        is_right = self._at < self._length and action == self._combination[self._at]
        self._at = self._at + 1 if is_right else 0
        self._step += 1
        return self._at, float(self._at == self._length), False, self._step >= 2 * self._length, {}
