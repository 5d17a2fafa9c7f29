"""Reading, clipping and scaling rewards."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from rollflow.core.arrays import Array, namespace
from rollflow.core.settings import Config
from rollflow.policies import Policy

# How many returns of absent agents are kept. An environment may never reuse an agent's id.
_MOST_IDLE_RETURNS = 10_000


def as_reward(reward: Any) -> float:
    """Converts an environment's reward to a float. Raises `ValueError` if it is not one number."""
    if isinstance(reward, float | int):
        return float(reward)
    try:
        return float(np.asarray(reward).item())
    except (TypeError, ValueError):
        raise ValueError(f"The environment gave the reward {reward!r}, not a number.") from None


def clipped_rewards(rewards: Array, config: Config) -> Array:
    """Applies the config's `clip_rewards`."""
    if clip := config["clip_rewards"]:
        return namespace(rewards).sign(rewards) if clip is True else rewards.clip(-clip, clip)
    return rewards


class RewardScaler:
    """Scales one policy's rewards by the running deviation of their discounted returns.

    There is one return for each environment and agent. It runs on from one episode into the next.
    """

    def __init__(self) -> None:
        self.returns: dict[Any, float] = {}
        """The least recently used come first."""

    def scale(
        self, policy: Policy, rewards: np.ndarray, runs: Sequence[tuple[Hashable, int]]
    ) -> np.ndarray:
        """Returns the scaled rewards. `runs` has the key and length of each consecutive run."""
        gamma, remaining, returns = policy.config["gamma"], iter(rewards.tolist()), []
        for key, length in runs:
            running = self.returns.pop(key, 0.0)
            for reward in itertools.islice(remaining, length):
                running = gamma * running + reward
                returns.append(running)
            self.returns[key] = running
        while len(self.returns) > len(runs) + _MOST_IDLE_RETURNS:
            del self.returns[next(iter(self.returns))]
        return policy.normalizers.scale_rewards(rewards, np.array(returns))
