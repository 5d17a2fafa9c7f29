"""Following one episode with many agents: who is in it, and which row gets each reward."""

import copy
import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any

from rollflow.core.errors import ConfigError, NonFiniteError
from rollflow.envs.multi_agent import AgentID, Ending, Turn
from rollflow.sampling.agent_mapping import AgentPolicyMapper
from rollflow.sampling.agents import Agent
from rollflow.sampling.checks import step_context
from rollflow.sampling.episode_ends import close_last_row
from rollflow.sampling.episodes import EpisodeSummary, MultiAgentEpisode
from rollflow.sampling.rewards import as_reward


class EpisodeCollector:
    """Tracks the agents of one episode as they join, act, are rewarded and leave."""

    def __init__(self, mapper: AgentPolicyMapper, episode: MultiAgentEpisode) -> None:
        self._mapper = mapper
        self.episode = episode
        episode.policy_for = lambda agent: self._role_of(agent)[1]
        self.agents: list[Agent] = []
        """The agents that are present, or have rows to hand out."""
        self.acting: list[Agent] = []
        self.unsent_steps = 0
        self._present: dict[AgentID, Agent] = {}
        self._roles: dict[AgentID, tuple[int, str]] = {}
        """Each agent's `agent_index` and policy id."""
        self._departed: dict[AgentID, Agent | None] = {}
        """The agents that have left, oldest first. Those with no open row to reward are None."""
        self._next_index = len(mapper.indices)
        self._by_policy: dict[str, list[float]] = {}
        """The summed return of each policy's agents, and their number."""
        self._state: Any = None

    @property
    def policy_ids(self) -> Collection[str]:
        """The policies that its agents have been mapped to."""
        return self._by_policy.keys()

    def place(self, *agent: AgentID, steps_ahead: int = 0) -> str:
        """Describes the episode's latest step, and any agent that it concerns, for an error."""
        episode, worker = self.episode, self._mapper.worker.worker_index
        at = episode.episode_id, episode.length + steps_ahead
        parts = [f"worker {worker}, environment {episode.env_index}"]
        parts += [f"agent {one!r}" for one in agent]
        return ", ".join([*parts, step_context(*at, episode.last_action, episode.last_info)])

    def _env_state(self) -> Any:
        """Returns the environment's state, which is asked for once in a turn."""
        if self._state is None:
            self._state = self._mapper.envs.members[self.episode.env_index].state()
        return self._state

    def _role_of(self, agent: AgentID) -> tuple[int, str]:
        if agent not in self._roles:
            name = self._mapper.policy_for(agent, self.episode)
            if (index := self._mapper.indices.get(agent)) is None:
                index, self._next_index = self._next_index, self._next_index + 1
            self._roles[agent] = index, name
            self._by_policy.setdefault(name, [0.0, 0])[1] += 1
            self.episode.agent_rewards[agent, name] = 0.0
        return self._roles[agent]

    def _join(self, agent_id: AgentID) -> Agent:
        agent = self._present[agent_id] = Agent(agent_id, *self._role_of(agent_id))
        if (earlier := self._departed.pop(agent_id, None)) is not None:
            close_last_row(earlier)
        self.agents.append(agent)
        return agent

    def update_episode(self, turn: Turn) -> None:
        """Copies a turn into the `Episode`, before any callback or mapping looks at it."""
        episode, copy_of = self.episode, self._mapper.copy
        last = {agent: end.obs for agent, end in turn.ended.items() if end.obs is not None}
        episode.last_obs.update(copy_of({**last, **turn.obs}))
        episode.last_info.update(copy_of(dict(turn.infos)))
        if turn.ended or episode.ended_agents:
            episode.ended_agents.update(turn.ended)
            episode.ended_agents.difference_update(turn.obs)
        if turn.over:
            episode.terminated, episode.truncated = turn.over.terminated, turn.over.truncated

    def update_agents(self, turn: Turn) -> None:
        """Credits a turn's rewards, ends the agents that left, and finds those that act next."""
        mapper, self._state = self._mapper, None
        for agent_id, reward in turn.rewards.items():
            self._credit(agent_id, as_reward(reward), agent_id in turn.obs)
        for agent_id, info in turn.infos.items() if self.episode.length else ():
            if info and (agent := self._present.get(agent_id) or self._departed.get(agent_id)):
                keys = mapper.worker.policy_map[agent.policy_id].summed_infos
                agent.add_up({key: info[key] for key in keys if key in info})
        for agent_id, ending in turn.ended.items():
            self._leave(agent_id, ending, turn.infos.get(agent_id))
        if turn.over:
            self._finish(turn.over, turn.infos)
        self.acting = [self._present.get(a) or self._join(a) for a in turn.obs]
        for agent in self.acting:
            obs, info = turn.obs[agent.agent_id], turn.infos.get(agent.agent_id)
            agent.observe(
                mapper.read_obs(agent, obs, info, self._env_state), mapper.read_info(agent, info)
            )
        while len(self._departed) > mapper.most_departed:
            self._forget(next(iter(self._departed)))

    def _credit(self, agent_id: AgentID, reward: float, acts_next: bool) -> None:
        """Adds a reward to the agent's open row, and to the episode's totals."""
        episode = self.episode
        if not math.isfinite(reward):
            raise NonFiniteError(
                f"The environment gave a NaN or an infinity in 'rewards' ({self.place(agent_id)})."
            )
        agent = self._present.get(agent_id)
        if agent is None and not (reward or acts_next):
            return  # Some environments list every agent that could be there.
        if agent is None and not acts_next and agent_id in self._departed:
            agent = self._departed[agent_id]
        elif agent is None:
            if not acts_next:
                self._check_is_not_forgotten(agent_id)
            agent = self._join(agent_id)
        if agent is not None:
            agent.earn(reward)
        name = self._roles[agent_id][1]
        self._by_policy[name][0] += reward
        episode.agent_rewards[agent_id, name] += reward
        episode.last_reward[agent_id] = reward
        episode.total_reward += reward

    def _check_is_not_forgotten(self, agent_id: AgentID) -> None:
        forgot_some = sum(count for _, count in self._by_policy.values()) > len(self._roles)
        if forgot_some and agent_id not in self._roles:
            raise ConfigError(
                f"The agent {agent_id!r} was rewarded, but is neither present nor among the last "
                f"{self._mapper.most_departed:,} that left, so no row can take the reward. Reward "
                "an agent sooner, or list every agent in 'possible_agents'."
            )

    def _leave(self, agent_id: AgentID, ending: Ending, info: Any) -> None:
        """Marks an agent as departed. Its last row stays open for late rewards."""
        if (agent := self._present.pop(agent_id, None)) is None:
            return
        if agent.is_open:
            if (obs := ending.obs) is not None:
                obs = self._mapper.read_obs(agent, obs, info, self._env_state)
            info = self._mapper.read_info(agent, info)
            agent.ending = ending.terminated, ending.truncated, obs, info
        else:  # It never moved, so no action of its own earned what it was given.
            agent.terminated, agent.truncated = ending.terminated, ending.truncated
        self._departed[agent_id] = agent if agent.is_open else None

    def _finish(self, over: Ending, infos: Mapping[AgentID, Any]) -> None:
        """Ends the episode for all agents, and closes their last rows."""
        for agent_id, agent in list(self._present.items()):
            if agent.early_reward and agent_id not in self._mapper.indices:
                raise ConfigError(
                    f"The environment rewarded {agent_id!r}, which it never observed or ended, so "
                    "no row can take the reward. Give a team's reward to each of its agents. If "
                    "this is an agent that had no turn, list it in 'possible_agents'."
                )
            self._leave(agent_id, over, infos.get(agent_id))
        for departed in filter(None, self._departed.values()):
            close_last_row(departed)
        self._departed.clear()

    def _forget(self, agent_id: AgentID) -> None:
        """Closes a departed agent's last row and drops its records, to bound the memory used."""
        episode = self.episode
        if (agent := self._departed.pop(agent_id)) is not None:
            close_last_row(agent)
        del episode.agent_rewards[agent_id, self._roles.pop(agent_id)[1]]
        episode.ended_agents.discard(agent_id)
        for last in (episode.last_obs, episode.last_action, episode.last_reward, episode.last_info):
            last.pop(agent_id, None)

    def drop_closed_rows(self) -> None:
        """Forgets the rows that have been handed out, and the agents that have no more."""
        self.agents, self.unsent_steps = [a for a in self.agents if not a.has_left], 0
        for agent in self.agents:
            agent.drop_closed_rows()

    def summary(self) -> EpisodeSummary:
        episode = self.episode
        by_policy = {name: (total, int(count)) for name, (total, count) in self._by_policy.items()}
        reward, metrics = episode.total_reward, episode.custom_metrics
        return EpisodeSummary(reward, episode.length, episode.env_index, metrics, by_policy)

    def get_state(self) -> dict[str, Any]:
        episode = {key: value for key, value in vars(self.episode).items() if key != "policy_for"}
        return {
            "episode": copy.deepcopy(episode),
            "agents": [dataclasses.asdict(agent) for agent in self.agents],
            "acting": [agent.agent_id for agent in self.acting],
            "unsent_steps": self.unsent_steps,
            "roles": dict(self._roles),
            "departed": list(self._departed),
            "next_index": self._next_index,
            "by_policy": copy.deepcopy(self._by_policy),
        }

    @classmethod
    def from_state(cls, mapper: AgentPolicyMapper, state: Mapping[str, Any]) -> "EpisodeCollector":
        collector = cls(mapper, MultiAgentEpisode(**state["episode"]))
        collector.agents = [Agent(**fields) for fields in state["agents"]]
        present = {agent.agent_id: agent for agent in collector.agents if not agent.has_left}
        collector._departed = {
            agent_id: present.pop(agent_id, None) for agent_id in state["departed"]
        }
        collector._present = present
        collector.acting = [collector._present[agent_id] for agent_id in state["acting"]]
        collector.unsent_steps, collector._next_index = state["unsent_steps"], state["next_index"]
        collector._roles, collector._by_policy = state["roles"], state["by_policy"]
        return collector
