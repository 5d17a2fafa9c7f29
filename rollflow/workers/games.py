"""An episode with many agents: who is in it, and which row each reward belongs to."""

import copy
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from rollflow.batches import SampleBatch
from rollflow.core.errors import ConfigError, NonFiniteError
from rollflow.core.notices import say_once
from rollflow.envs.agent_spaces import mask_in, masked_observation, spaces_of
from rollflow.envs.multi_agent import AgentEnvs, AgentID, Ending, Turn
from rollflow.envs.spaces import has_action_mask
from rollflow.envs.vector import Leaves, copied
from rollflow.workers.agents import Agent, MultiAgentEpisode
from rollflow.workers.episodes import AgentsSummary
from rollflow.workers.fragment import as_reward
from rollflow.workers.policy_setup import check_agent_fits

# Of agents that have left, and of checks that have passed. Ids may be new for ever.
_MOST_REMEMBERED = 1000


class Casting:
    """What a worker's games share: it gives agents their policies, and reads their observations."""

    def __init__(self, envs: AgentEnvs, worker: Any, copies: bool) -> None:
        self.envs, self.worker = envs, worker
        self.copy = copied if copies else lambda value: value
        self.indices = {agent: index for index, agent in enumerate(envs.declared_agents)}
        self._checked: set[tuple[AgentID, str]] = set()

    def policy_for(self, agent: AgentID, episode: MultiAgentEpisode) -> str:
        name = self.worker.policy_mapping(agent, episode, self.worker)
        if (agent, name) not in self._checked:
            spaces = spaces_of(self.envs.members[episode.env_index], agent)
            check_agent_fits(agent, spaces, name, self.worker.policy_map[name])
            if len(self._checked) >= _MOST_REMEMBERED:
                self._checked.clear()
            self._checked.add((agent, name))
        return name

    def show(self, agent: Agent, obs: Any, info: Any) -> None:
        """Copies at once, since the environment may reuse its arrays. None repeats the last."""
        policy = self.worker.policy_map[agent.policy_id]
        row = agent.obs if obs is None and agent.has_left else self._row(agent, policy, obs, info)
        keeps_info = info and (
            policy.summed_infos or SampleBatch.INFOS in policy.config["extra_columns"]
        )
        agent.observe(row, copied(info) if keeps_info else {})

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


class Game:
    def __init__(self, casting: Casting, episode: MultiAgentEpisode) -> None:
        self._casting = casting
        self.episode = episode
        episode.policy_for = lambda agent: self._role_of(agent)[1]
        self.agents: list[Agent] = []
        """Those that are present, or have rows to hand out."""
        self.acting: list[Agent] = []
        self.unsent_steps = 0
        self._present: dict[AgentID, Agent] = {}
        self._roles: dict[AgentID, tuple[int, str]] = {}
        self._departed: dict[AgentID, None] = {}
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
        self._departed.pop(agent_id, None)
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
            if (agent := self._present.get(agent_id)) is not None and info:
                keys = self._casting.worker.policy_map[agent.policy_id].summed_infos
                agent.add_up({key: info[key] for key in keys if key in info})
        for agent_id, ending in turn.ended.items():
            self._leave(agent_id, ending, turn.infos.get(agent_id))
        if turn.over:
            for agent_id in list(self._present):
                self._leave(agent_id, turn.over, turn.infos.get(agent_id))
        self.acting = [self._present.get(a) or self._join(a) for a in turn.obs]
        for agent in self.acting:
            self._casting.show(agent, turn.obs[agent.agent_id], turn.infos.get(agent.agent_id))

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
        if agent is None and (acts_next or agent_id not in self._departed):
            agent = self._join(agent_id)
        if agent is not None:
            agent.earn(reward)
        else:
            say_once(
                "An agent was rewarded after it had ended. That counts in the results, but no row "
                "is left to learn it from. Let the agent end with its last reward instead."
            )
        name = self._roles[agent_id][1]
        self._by_policy[name][0] += reward
        episode.agent_rewards[agent_id, name] += reward
        episode.last_reward[agent_id] = reward
        episode.total_reward += reward

    def _leave(self, agent_id: AgentID, ending: Ending, info: Any) -> None:
        if (agent := self._present.pop(agent_id, None)) is None:
            return
        agent.terminated, agent.truncated = ending.terminated, ending.truncated
        if agent.is_open:
            if ending.obs is None and not ending.terminated:
                say_once(
                    "An agent was truncated without a last observation, so it bootstraps from the "
                    "one it last acted on. Give every agent an observation at a time limit."
                )
            self._casting.show(agent, ending.obs, info)
        self._departed[agent_id] = None
        if len(self._departed) > _MOST_REMEMBERED:
            self._forget(next(iter(self._departed)))

    def _forget(self, agent_id: AgentID) -> None:
        episode = self.episode
        del self._departed[agent_id], episode.agent_rewards[agent_id, self._roles.pop(agent_id)[1]]
        for last in (episode.last_obs, episode.last_action, episode.last_reward, episode.last_info):
            last.pop(agent_id, None)

    def drop_closed_rows(self) -> None:
        self.agents, self.unsent_steps = list(self._present.values()), 0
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
    def from_state(cls, casting: Casting, state: Mapping[str, Any]) -> "Game":
        game = cls(casting, MultiAgentEpisode(**state["episode"]))
        game.agents = [Agent(**fields) for fields in state["agents"]]
        game._present = {agent.agent_id: agent for agent in game.agents if not agent.has_left}
        game.acting = [game._present[agent_id] for agent_id in state["acting"]]
        game.unsent_steps, game._next_index = state["unsent_steps"], state["next_index"]
        game._roles, game._by_policy = state["roles"], state["by_policy"]
        game._departed = dict.fromkeys(state["departed"])
        return game
