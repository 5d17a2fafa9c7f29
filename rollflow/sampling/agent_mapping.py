"""Mapping agents to policies, and reading their observations in those policies' layouts."""

from collections.abc import Callable
from typing import Any

from rollflow.core.errors import ConfigError
from rollflow.envs import agent_spaces
from rollflow.envs.global_state import beside_state
from rollflow.envs.multi_agent import AgentEnvs, AgentID
from rollflow.envs.spaces import has_action_mask
from rollflow.envs.vector import Leaves, copied
from rollflow.sampling.agents import Agent
from rollflow.sampling.columns import wants_infos
from rollflow.sampling.episodes import MultiAgentEpisode

# How many departed agents and passed checks are kept. An environment may never reuse an id.
_MOST_REMEMBERED = 1000


class AgentPolicyMapper:
    """Gives a worker's agents their policies, and checks that their spaces fit.

    With `copies`, the values that an `Episode` shows are copied, since environments may reuse them.
    """

    def __init__(self, envs: AgentEnvs, worker: Any, copies: bool) -> None:
        self.envs, self.worker = envs, worker
        self.copy = copied if copies else lambda value: value
        self.indices = {agent: index for index, agent in enumerate(envs.declared_agents)}
        self.most_departed = max(_MOST_REMEMBERED, len(self.indices))
        self._checked: set[tuple[AgentID, str]] = set()

    def policy_for(self, agent: AgentID, episode: MultiAgentEpisode) -> str:
        """Returns the id of the policy that the user's mapping gives this agent."""
        name = self.worker.policy_mapping(agent, episode, self.worker)
        if (agent, name) not in self._checked:
            spaces = agent_spaces.spaces_of(self.envs.members[episode.env_index], agent)
            if self.worker.policy_map[name].preprocessor:
                spaces = spaces._replace(observation_space=None)
            agent_spaces.check_agent_fits(agent, spaces, name, self.worker.policy_map[name])
            agent_spaces.check_actions_within(agent, spaces, name, self.worker.policy_map[name])
            if len(self._checked) >= _MOST_REMEMBERED:
                self._checked.clear()
            self._checked.add((agent, name))
        return name

    def read_info(self, agent: Agent, info: Any) -> Any:
        """Returns a copy of an agent's info, or an empty one if its policy has no use for it."""
        policy = self.worker.policy_map[agent.policy_id]
        return copied(info) if info and wants_infos(policy, policy.config) else {}

    def read_obs(self, agent: Agent, obs: Any, info: Any, state: Callable[[], Any]) -> Leaves:
        """Returns a copy of an agent's observation as one row, with any mask and `state()`."""
        policy = self.worker.policy_map[agent.policy_id]
        layout = policy.observation_layout
        if policy.preprocessor:
            obs = policy.preprocessor.transform(obs)
        elif layout.nested and has_action_mask(layout.space):
            obs = agent_spaces.masked_observation(obs, info, layout.space)
        elif info and agent_spaces.mask_in(info) is not None:
            raise ConfigError(
                f"The info of {agent.agent_id!r} has an 'action_mask', but policy "
                f"{agent.policy_id!r} has no room for one. Give a mask in reset's infos too."
            )
        if policy.sees_state:
            obs = beside_state(obs, state())
        try:
            return layout.stack([obs])
        except ConfigError as error:
            raise ConfigError(
                f"The observation of {agent.agent_id!r} does not fit policy "
                f"{agent.policy_id!r}. {error}"
            ) from None
