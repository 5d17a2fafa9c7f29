"""What a worker stores about each agent of an episode with many agents."""

import dataclasses
from dataclasses import field
from typing import Any

from rollflow.envs.multi_agent import AgentID
from rollflow.envs.vector import Leaves
from rollflow.sampling.episodes import MultiAgentEpisode


@dataclasses.dataclass(slots=True)
class Agent:
    """An agent from joining an episode until leaving it, with its rows not yet handed out.

    A row opens when the agent acts. It gathers rewards until the next observation closes it. The
    last row stays open for as long as the episode may still reward the agent.
    """

    agent_id: AgentID
    index: int
    policy_id: str
    obs: Leaves = field(default_factory=list)
    """Its latest observation, as one row."""
    rows: list[int] = field(default_factory=list)
    """Row numbers in its policy's `PolicyCollector`."""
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
    """The totals of its policy's `summed_infos` since its last row closed."""
    ending: tuple[bool, bool, Leaves | None, Any] | None = None
    """While its last row is kept open: terminated, truncated, the last observation and its info."""
    scaled_rewards: list[float] = field(default_factory=list)
    """Its closed rows' rewards, after any clipping and scaling."""

    def add_up(self, numbers: dict[str, Any]) -> None:
        """Adds an info's numbers to the totals that the open row will carry."""
        self.sums |= {key: self.sums.get(key, 0) + value for key, value in numbers.items()}

    def act(self, row: int) -> None:
        """Opens a row, whose number in the policy's table is `row`."""
        self.rows.append(row)
        self.rewards.append(self.early_reward)
        self.early_reward, self.is_open = 0.0, True

    def earn(self, reward: float) -> None:
        """Credits a reward to the open row, or else to the next."""
        if self.is_open:
            self.rewards[-1] += reward
        else:
            self.early_reward += reward

    def observe(self, obs: Leaves, info: Any) -> None:
        """Stores the next observation, which closes the open row."""
        if self.is_open:
            self.infos.append({**info, **self.sums} if self.sums else info)
            self.sums = {}
            self.last_reward = self.rewards[-1]
        self.obs, self.is_open = obs, False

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


AgentRef = tuple[MultiAgentEpisode, Agent]
