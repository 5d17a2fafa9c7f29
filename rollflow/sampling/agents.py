"""What a worker remembers of each agent, and of each episode with many agents."""

import dataclasses
from collections.abc import Callable
from dataclasses import field
from typing import Any

import numpy as np

from rollflow.core.errors import ConfigError
from rollflow.envs.multi_agent import AgentID
from rollflow.envs.vector import Leaves
from rollflow.sampling.observer import Episode


@dataclasses.dataclass(slots=True)
class Agent:
    """An agent's stay in an episode, with the rows of it that have not been handed out.

    A row opens when the agent acts. It gathers rewards until the next observation closes it. The
    last row stays open for as long as the episode may still reward the agent.
    """

    agent_id: AgentID
    index: int
    policy_id: str
    obs: Leaves = field(default_factory=list)
    """The latest, as one row."""
    rows: list[int] = field(default_factory=list)
    """Places in its policy's `PolicyCollector`."""
    rewards: list[float] = field(default_factory=list)
    infos: list[Any] = field(default_factory=list)
    is_open: bool = False
    early_reward: float = 0.0
    """Earned before its first move, to which it is credited."""
    terminated: bool = False
    truncated: bool = False
    previous: dict[str, Any] = field(default_factory=dict)
    """The action and reward of the last row that was handed out, if they are asked for."""
    memory: tuple[Any, ...] = ()
    """Its policy's state after its last move."""
    last_reward: float = 0.0
    sums: dict[str, Any] = field(default_factory=dict)
    """Of its policy's `summed_infos`, since its last row closed."""

    ending: tuple[bool, bool, Leaves | None, Any] | None = None
    """While its last row is kept open: terminated, truncated, the last observation and its info."""
    scaled_rewards: list[float] = field(default_factory=list)
    """Those of its closed rows, if its policy scales rewards."""

    def add_up(self, numbers: dict[str, Any]) -> None:
        self.sums |= {key: self.sums.get(key, 0) + value for key, value in numbers.items()}

    def act(self, row: int) -> None:
        self.rows.append(row)
        self.rewards.append(self.early_reward)
        self.early_reward, self.is_open = 0.0, True

    def earn(self, reward: float) -> None:
        if self.is_open:
            self.rewards[-1] += reward
        else:
            self.early_reward += reward

    def observe(self, obs: Leaves, info: Any) -> None:
        if self.is_open:
            self.infos.append({**info, **self.sums} if self.sums else info)
            self.sums = {}
            self.last_reward = self.rewards[-1]
        self.obs, self.is_open = obs, False

    def end(self) -> None:
        """Closes its last row, after which nothing can be credited to it."""
        assert self.ending is not None
        (self.terminated, self.truncated, obs, info), self.ending = self.ending, None
        if obs is not None or self.terminated:
            self.observe(self.obs if obs is None else obs, info)
        elif self.is_open and (self.rewards[-1] or any(map(np.any, self.sums.values()))):
            raise ConfigError(
                f"The agent {self.agent_id!r} was truncated without a last observation, so what "
                "it earned since its last move has no state to bootstrap from. Give every agent "
                "an observation at a time limit, or else terminate it."
            )
        # Otherwise the row, which holds no reward, stays open and is never handed out. The one
        # before it leads to a known state, and ends the segment.

    @property
    def has_left(self) -> bool:
        return self.terminated or self.truncated

    @property
    def closed_rows(self) -> int:
        return len(self.infos)

    def drop_closed_rows(self) -> None:
        count = self.closed_rows
        del self.rows[:count], self.rewards[:count], self.infos[:count]
        self.scaled_rewards.clear()


@dataclasses.dataclass
class MultiAgentEpisode(Episode):
    """Its `last_*` are dictionaries by agent id. `total_reward` sums over the agents."""

    last_action: Any = field(default_factory=dict)
    last_reward: Any = field(default_factory=dict)
    last_info: dict[Any, Any] = field(default_factory=dict)
    agent_rewards: dict[tuple[AgentID, str], float] = field(default_factory=dict)
    """The return so far, by `(agent_id, policy_id)`."""
    policy_for: Callable[[AgentID], str] = field(default=str, repr=False, compare=False)
    """The id of the policy that plays an agent."""

    def get_agents(self) -> list[AgentID]:
        return list(dict.fromkeys([*self.last_obs, *(agent for agent, _ in self.agent_rewards)]))

    def last_observation_for(self, agent_id: Any = None) -> Any:
        return self.last_obs.get(agent_id)

    def last_action_for(self, agent_id: Any = None) -> Any:
        return self.last_action.get(agent_id)

    def last_reward_for(self, agent_id: Any = None) -> float:
        return self.last_reward.get(agent_id, 0.0)

    def last_info_for(self, agent_id: Any = None) -> dict[str, Any]:
        return self.last_info.get(agent_id, {})
