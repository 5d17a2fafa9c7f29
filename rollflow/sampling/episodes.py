"""Episodes as users see them: under way in callbacks, and summarised once they end."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rollflow.batches import DEFAULT_POLICY_ID
from rollflow.envs.multi_agent import AgentID

# If nobody collects, the oldest summaries are dropped. They are still counted.
MOST_SUMMARIES_KEPT = 10_000


@dataclass
class Episode:
    """An episode under way, as callbacks see it.

    Observations and rewards are the environment's own, before any filter, clipping or scaling.
    """

    episode_id: int
    env_index: int
    last_obs: Any
    last_action: Any = None
    last_reward: float = 0.0
    last_info: dict[str, Any] = field(default_factory=dict)
    length: int = 0
    total_reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    user_data: dict[str, Any] = field(default_factory=dict)
    """For your own notes."""
    custom_metrics: dict[str, float] = field(default_factory=dict)
    """Numbers whose mean, minimum and maximum over episodes are reported."""

    def last_observation_for(self, agent_id: Any = None) -> Any:
        """Returns the latest observation; with many agents, that of `agent_id`."""
        return self.last_obs

    def last_action_for(self, agent_id: Any = None) -> Any:
        """Returns the latest action; with many agents, that of `agent_id`."""
        return self.last_action

    def last_reward_for(self, agent_id: Any = None) -> float:
        """Returns the latest reward; with many agents, that of `agent_id`."""
        return self.last_reward

    def last_info_for(self, agent_id: Any = None) -> dict[str, Any]:
        """Returns the latest info; with many agents, that of `agent_id`."""
        return self.last_info


@dataclass
class MultiAgentEpisode(Episode):
    """An episode with many agents.

    Its `last_*` attributes are dictionaries by agent id, and `total_reward` sums over the agents.
    """

    last_action: Any = field(default_factory=dict)
    last_reward: Any = field(default_factory=dict)
    last_info: dict[Any, Any] = field(default_factory=dict)
    agent_rewards: dict[tuple[AgentID, str], float] = field(default_factory=dict)
    """The return so far, by `(agent_id, policy_id)`."""
    ended_agents: set[AgentID] = field(default_factory=set)
    """The agents that have left, and have not come back."""
    policy_for: Callable[[AgentID], str] = field(default=str, repr=False, compare=False)
    """The id of the policy that an agent is mapped to."""

    def get_agents(self) -> list[AgentID]:
        """Returns the ids of the agents that have been observed or rewarded."""
        return list(dict.fromkeys([*self.last_obs, *(agent for agent, _ in self.agent_rewards)]))

    def last_observation_for(self, agent_id: Any = None) -> Any:
        return self.last_obs.get(agent_id)

    def last_action_for(self, agent_id: Any = None) -> Any:
        return self.last_action.get(agent_id)

    def last_reward_for(self, agent_id: Any = None) -> float:
        return self.last_reward.get(agent_id, 0.0)

    def last_info_for(self, agent_id: Any = None) -> dict[str, Any]:
        return self.last_info.get(agent_id, {})


class EpisodeSummary(NamedTuple):
    """A finished episode. `reward` is its return before any clipping or scaling."""

    reward: float
    length: int
    env_index: int = 0
    custom_metrics: Mapping[str, float] | None = None
    by_policy: Mapping[str, tuple[float, int]] | None = None
    """The `policy_rewards` of an episode with many agents."""

    @property
    def policy_rewards(self) -> Mapping[str, tuple[float, int]]:
        """The summed return of each policy's agents, and their number."""
        return {DEFAULT_POLICY_ID: (self.reward, 1)} if self.by_policy is None else self.by_policy


class FinishedEpisodes(NamedTuple):
    """The number of episodes that have ended, and summaries of the latest of them."""

    total: int
    latest: list[EpisodeSummary]


def joined_episodes(parts: Sequence[FinishedEpisodes]) -> FinishedEpisodes:
    """Joins what one worker has reported, and keeps as many summaries as the worker would."""
    latest = [summary for part in parts for summary in part.latest]
    return FinishedEpisodes(sum(part.total for part in parts), latest[-MOST_SUMMARIES_KEPT:])
