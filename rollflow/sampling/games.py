"""An episode with many agents: who is in it, and which row each reward belongs to."""

import copy
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from rollflow.batches import SampleBatch
from rollflow.core.errors import ConfigError, NonFiniteError
from rollflow.envs.agent_spaces import (
    check_actions_within,
    check_agent_fits,
    mask_in,
    masked_observation,
    spaces_of,
)
from rollflow.envs.multi_agent import AgentEnvs, AgentID, Ending, Turn
from rollflow.envs.spaces import has_action_mask
from rollflow.envs.vector import Leaves, copied
from rollflow.sampling.agents import Agent, MultiAgentEpisode
from rollflow.sampling.episodes import AgentsSummary
from rollflow.sampling.fragment import as_reward

# Of agents that have left, and of checks that have passed. Ids may be new for ever.
_MOST_REMEMBERED = 1000


class AgentPolicyMapper:
    """What a worker's games share: it gives agents their policies, and reads their observations."""

    def __init__(self, envs: AgentEnvs, worker: Any, copies: bool) -> None:
        self.envs, self.worker = envs, worker
        self.copy = copied if copies else lambda value: value
        self.indices = {agent: index for index, agent in enumerate(envs.declared_agents)}
        self.most_departed = max(_MOST_REMEMBERED, len(self.indices))
        self._checked: set[tuple[AgentID, str]] = set()

    def policy_for(self, agent: AgentID, episode: MultiAgentEpisode) -> str:
        name = self.worker.policy_mapping(agent, episode, self.worker)
        if (agent, name) not in self._checked:
            spaces = spaces_of(self.envs.members[episode.env_index], agent)
            check_agent_fits(agent, spaces, name, self.worker.policy_map[name])
            check_actions_within(agent, spaces, name, self.worker.policy_map[name])
            if len(self._checked) >= _MOST_REMEMBERED:
                self._checked.clear()
            self._checked.add((agent, name))
        return name

    def read(self, agent: Agent, obs: Any, info: Any) -> tuple[Leaves, Any]:
        """Copies at once, since the environment may reuse its arrays."""
        policy = self.worker.policy_map[agent.policy_id]
        return self._row(agent, policy, obs, info), self._kept_info(policy, info)

    def read_ending(self, agent: Agent, ending: Ending, info: Any) -> tuple[Leaves | None, Any]:
        if ending.obs is not None:
            return self.read(agent, ending.obs, info)
        return None, self._kept_info(self.worker.policy_map[agent.policy_id], info)

    def _kept_info(self, policy: Any, info: Any) -> Any:
        keeps = info and (
            policy.summed_infos or SampleBatch.INFOS in policy.config["extra_columns"]
        )
        return copied(info) if keeps else {}

    def _row(self, agent: Agent, policy: Any, obs: Any, info: Any) -> Leaves:
        layout = policy.observation_layout
        if layout.nested and has_action_mask(layout.space):
            obs = masked_observation(obs, info, layout.space)
        elif info and mask_in(info) is not None:
            raise ConfigError(
                f"The info of {agent.agent_id!r} has an 'action_mask', but policy "
                f"{agent.policy_id!r} has no room for one. Give a mask in reset's infos too."
            )
        try:
            return layout.stack([obs])
        except ConfigError as error:
            raise ConfigError(
                f"The observation of {agent.agent_id!r} does not fit policy "
                f"{agent.policy_id!r}. {error}"
            ) from None


class EpisodeCollector:
    def __init__(self, casting: AgentPolicyMapper, episode: MultiAgentEpisode) -> None:
        self._casting = casting
        self.episode = episode
        episode.policy_for = lambda agent: self._role_of(agent)[1]
        self.agents: list[Agent] = []
        """Those that are present, or have rows to hand out."""
        self.acting: list[Agent] = []
        self.unsent_steps = 0
        self._present: dict[AgentID, Agent] = {}
        self._roles: dict[AgentID, tuple[int, str]] = {}
        self._departed: dict[AgentID, Agent | None] = {}
        """Oldest first, each with its stay if that has a last row for late rewards."""
        self._next_index = len(casting.indices)
        self._by_policy: dict[str, list[float]] = {}

    def _role_of(self, agent: AgentID) -> tuple[int, str]:
        if agent not in self._roles:
            name = self._casting.policy_for(agent, self.episode)
            if (index := self._casting.indices.get(agent)) is None:
                index, self._next_index = self._next_index, self._next_index + 1
            self._roles[agent] = index, name
            self._by_policy.setdefault(name, [0.0, 0])[1] += 1
            self.episode.agent_rewards[agent, name] = 0.0
        return self._roles[agent]

    def _join(self, agent_id: AgentID) -> Agent:
        agent = self._present[agent_id] = Agent(agent_id, *self._role_of(agent_id))
        if (earlier := self._departed.pop(agent_id, None)) is not None:
            earlier.end()
        self.agents.append(agent)
        return agent

    def note(self, turn: Turn) -> None:
        """Shows the turn in the episode, before any callback or mapping looks at it."""
        episode, copy_of = self.episode, self._casting.copy
        last = {agent: end.obs for agent, end in turn.ended.items() if end.obs is not None}
        episode.last_obs.update(copy_of({**last, **turn.obs}))
        episode.last_info.update(copy_of(dict(turn.infos)))
        if turn.over:
            episode.terminated, episode.truncated = turn.over.terminated, turn.over.truncated

    def take(self, turn: Turn) -> None:
        for agent_id, reward in turn.rewards.items():
            self._credit(agent_id, as_reward(reward), agent_id in turn.obs)
        for agent_id, info in turn.infos.items() if self.episode.length else ():
            if info and (agent := self._present.get(agent_id) or self._departed.get(agent_id)):
                keys = self._casting.worker.policy_map[agent.policy_id].summed_infos
                agent.add_up({key: info[key] for key in keys if key in info})
        for agent_id, ending in turn.ended.items():
            self._leave(agent_id, ending, turn.infos.get(agent_id))
        if turn.over:
            self._finish(turn.over, turn.infos)
        self.acting = [self._present.get(a) or self._join(a) for a in turn.obs]
        for agent in self.acting:
            obs, info = turn.obs[agent.agent_id], turn.infos.get(agent.agent_id)
            agent.observe(*self._casting.read(agent, obs, info))
        while len(self._departed) > self._casting.most_departed:
            self._forget(next(iter(self._departed)))

    def _credit(self, agent_id: AgentID, reward: float, acts_next: bool) -> None:
        episode = self.episode
        if not math.isfinite(reward):
            raise NonFiniteError(
                "The environment gave a NaN or an infinity in 'rewards' (worker "
                f"{self._casting.worker.worker_index}, environment {episode.env_index}, "
                f"agent {agent_id!r})."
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
                f"{self._casting.most_departed:,} that left, so no row can take the reward. Reward "
                "an agent sooner, or list every agent in 'possible_agents'."
            )

    def _leave(self, agent_id: AgentID, ending: Ending, info: Any) -> None:
        if (agent := self._present.pop(agent_id, None)) is None:
            return
        if agent.is_open:
            last = self._casting.read_ending(agent, ending, info)
            agent.ending = ending.terminated, ending.truncated, *last
        else:  # It never moved, so no action of its own earned what it was given.
            agent.terminated, agent.truncated = ending.terminated, ending.truncated
        self._departed[agent_id] = agent if agent.is_open else None

    def _finish(self, over: Ending, infos: Mapping[AgentID, Any]) -> None:
        for agent_id, agent in list(self._present.items()):
            if agent.early_reward and agent_id not in self._casting.indices:
                raise ConfigError(
                    f"The environment rewarded {agent_id!r}, which it never observed or ended, so "
                    "no row can take the reward. Give a team's reward to each of its agents. If "
                    "this is an agent that had no turn, list it in 'possible_agents'."
                )
            self._leave(agent_id, over, infos.get(agent_id))
        for departed in filter(None, self._departed.values()):
            departed.end()
        self._departed.clear()

    def _forget(self, agent_id: AgentID) -> None:
        episode = self.episode
        if (agent := self._departed.pop(agent_id)) is not None:
            agent.end()
        del episode.agent_rewards[agent_id, self._roles.pop(agent_id)[1]]
        for last in (episode.last_obs, episode.last_action, episode.last_reward, episode.last_info):
            last.pop(agent_id, None)

    def drop_closed_rows(self) -> None:
        self.agents, self.unsent_steps = [a for a in self.agents if not a.has_left], 0
        for agent in self.agents:
            agent.drop_closed_rows()

    def summary(self) -> AgentsSummary:
        episode = self.episode
        by_policy = {name: (total, int(count)) for name, (total, count) in self._by_policy.items()}
        return AgentsSummary(
            episode.total_reward,
            episode.length,
            episode.env_index,
            episode.custom_metrics,
            by_policy,
        )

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
    def from_state(cls, casting: AgentPolicyMapper, state: Mapping[str, Any]) -> "EpisodeCollector":
        game = cls(casting, MultiAgentEpisode(**state["episode"]))
        game.agents = [Agent(**fields) for fields in state["agents"]]
        staying = {agent.agent_id: agent for agent in game.agents if not agent.has_left}
        game._departed = {agent_id: staying.pop(agent_id, None) for agent_id in state["departed"]}
        game._present = staying
        game.acting = [game._present[agent_id] for agent_id in state["acting"]]
        game.unsent_steps, game._next_index = state["unsent_steps"], state["next_index"]
        game._roles, game._by_policy = state["roles"], state["by_policy"]
        return game
