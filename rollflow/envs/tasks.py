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


class HiddenColoursEnv(CombinationLockEnv):
    """A `CombinationLockEnv` of `length` (16), with something to find out and with noise.

    Each place has one of four colours, which are drawn anew for each episode. It shows the place,
    the colours of all places reached so far (0 for the others), and a number that is only noise.
    """

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        super().__init__({"length": 16, **(config or {})})
        self.observation_space = spaces.MultiDiscrete([self._length + 1, *[5] * self._length, 8])
        self._colours = np.zeros(self._length, np.int64)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Starts an episode, and returns `(obs, info)`."""
        gymnasium.Env.reset(self, seed=seed)
        self._colours[:] = 0
        return self._observe(super().reset()[0]), {}

    def step(self, action: Any) -> Step:
        """Takes `action`, and returns `(obs, reward, terminated, truncated, info)`."""
        place, *outcome = super().step(action)
        if place and not self._colours[place - 1]:
            self._colours[place - 1] = self.np_random.integers(1, 5)
        return self._observe(place), *outcome  # type: ignore[return-value]

    def _observe(self, place: int) -> np.ndarray:
        return np.array([place, *self._colours, self.np_random.integers(8)])


class DelayedFineEnv(gymnasium.Env):
    """A constrained task in which a cost comes `delay` (10) steps after its cause.

    In the first step, action 1 speeds and earns 1. The next observation shows whether it did, and
    later ones show only the time. The last step has an `info["cost"]` of 10 if it did.
    """

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        self._delay = (config or {}).get("delay", 10)
        self.observation_space, self.action_space = spaces.Box(0, 1, (3,)), spaces.Discrete(2)
        self._has_sped = self._step = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Starts an episode, and returns `(obs, info)`."""
        self._has_sped = self._step = 0
        return np.array([1, 0, 0], np.float32), {}

    def step(self, action: Any) -> Step:
        """Takes `action`, and returns `(obs, reward, terminated, truncated, info)`."""
        self._step += 1
        speeds, over = self._step == 1 and action == 1, self._step > self._delay
        self._has_sped |= speeds
        obs = np.array([0, self._step / (self._delay + 1), speeds], np.float32)
        return obs, float(speeds), over, False, {"cost": 10.0 * (over and self._has_sped)}


class LeapingEnv(gymnasium.Env):
    """A task with many actions whose effects are simple, and pay only at the goal.

    It shows a point in a square from -1 to 1. Each of `actions` (64) moves it by a fixed leap of up
    to 0.4. Coming within 0.1 of the centre pays 1 and ends the episode, which is cut after 8 steps.
    """

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        count = (config or {}).get("actions", 64)
        self.observation_space, self.action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(count)
        self._leaps = np.random.default_rng(count).uniform(-0.4, 0.4, (count, 2))
        self._at, self._step = np.zeros(2, np.float32), 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Starts an episode, and returns `(obs, info)`."""
        super().reset(seed=seed)
        self._at, self._step = self.np_random.uniform(-1, 1, 2).astype(np.float32), 0
        return self._at, {}

    def step(self, action: Any) -> Step:
        """Takes `action`, and returns `(obs, reward, terminated, truncated, info)`."""
        self._at = (self._at + self._leaps[action]).clip(-1, 1).astype(np.float32)
        self._step += 1
        arrived = bool(np.hypot(*self._at) < 0.1)
        return self._at, float(arrived), arrived, self._step >= 8 and not arrived, {}


class BitFlippingEnv(gymnasium.Env):
    """A goal task: action i flips bit i of `bits` (20), until they equal a random goal.

    Each step pays -1 but the one that arrives, and an episode is cut after as many steps as bits.
    """

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        self._count = count = (config or {}).get("bits", 20)
        names = "achieved_goal", "desired_goal"
        self.observation_space = spaces.Dict({name: spaces.MultiBinary(count) for name in names})
        self.action_space = spaces.Discrete(count)
        self._bits, self._goal, self._step = np.zeros(count, np.int8), np.ones(count, np.int8), 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Starts an episode, and returns `(obs, info)`."""
        super().reset(seed=seed)
        self._bits, self._goal = self.np_random.integers(2, size=(2, self._count), dtype=np.int8)
        self._step = 0
        return self._observe(), {}

    def step(self, action: Any) -> Step:
        """Takes `action`, and returns `(obs, reward, terminated, truncated, info)`."""
        self._bits[action] ^= 1
        self._step += 1
        arrived = bool(self.compute_terminated(self._bits, self._goal, {}))
        return (
            self._observe(),
            arrived - 1.0,
            arrived,
            self._step >= self._count and not arrived,
            {},
        )

    def compute_terminated(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        """Returns whether the bits equal the goal, for one row or for each of many."""
        return (achieved_goal == desired_goal).all(-1)

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        """Returns 0 at the goal and -1 elsewhere, for one row or for each of many."""
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def _observe(self) -> dict[str, np.ndarray]:
        return {"achieved_goal": self._bits.copy(), "desired_goal": self._goal.copy()}
