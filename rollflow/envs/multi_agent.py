"""One way to step an environment with many agents, whichever interface it has."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import Space

from rollflow.core.errors import ConfigError, describe
from rollflow.envs.group import EnvGroup
from rollflow.envs.wrappers import check_is_env, seeded_reset

AgentID = Hashable
ALL = "__all__"
_NOT_AGENTS = (ALL, "__common__")
_LISTS_OF_AGENTS = ("possible_agents", "get_agent_ids", "_agent_ids")


class MultiAgentEnv:
    """The base class for environments whose values are dictionaries by agent id.

    The agents that are given an observation, and have not ended, act in the next step. Any agent
    may be rewarded in any step. Set `observation_space` and `action_space` if all agents have the
    same, or else `observation_spaces` and `action_spaces`.
    """

    possible_agents: Sequence[Any] = ()
    observation_space: Space | None = None
    action_space: Space | None = None
    observation_spaces: Mapping[Any, Space] | None = None
    action_spaces: Mapping[Any, Space] | None = None
    state_space: Space | None = None
    """The space of `state()`. It is needed only if that is not one array of numbers."""

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[dict[Any, Any], dict[Any, Any]]:
        """Starts an episode, and returns `(observations, infos)`."""
        raise NotImplementedError(f"{type(self).__name__} must define reset.")

    def step(self, actions: dict[Any, Any]) -> tuple[dict[Any, Any], ...]:
        """Applies `actions`, and returns `(observations, rewards, terminateds, truncateds, infos)`.

        `"__all__"` in `terminateds` or `truncateds` says whether the episode is over.
        """
        raise NotImplementedError(f"{type(self).__name__} must define step.")

    def state(self) -> Any:
        """Returns the whole state after the last reset or step, for `critic_sees_state`."""
        raise NotImplementedError(f"{type(self).__name__} does not define state().")

    def close(self) -> None:
        """Releases what the environment holds."""


class Ending(NamedTuple):
    """How an agent's episode ended."""

    terminated: bool
    truncated: bool
    obs: Any = None
    """The agent's last observation, if the environment gave one."""


class Turn(NamedTuple):
    """The outcome of a reset or a step. The environment may overwrite it in its next call."""

    obs: Mapping[AgentID, Any]
    """The observations of the agents that act next."""
    rewards: Mapping[AgentID, Any]
    ended: Mapping[AgentID, Ending]
    infos: Mapping[AgentID, Any]
    over: Ending | None = None
    """If the episode is over, how it ends for the agents that are not in `ended`."""


def is_multi_agent(env: Any) -> bool:
    """Returns whether `env` has one of the interfaces for many agents."""
    if _is_pettingzoo(env):
        return True
    layers = (env, getattr(env, "unwrapped", env))
    if any(cls.__name__ == "MultiAgentEnv" for layer in layers for cls in type(layer).__mro__):
        return True
    if isinstance(env, gymnasium.Env):  # It may well control many agents as one.
        return getattr(env, "observation_space", None) is None and _lists_agents(env)
    return _lists_agents(env)


def _lists_agents(env: Any) -> bool:
    return any(hasattr(env, name) for name in (*_LISTS_OF_AGENTS, "observation_spaces"))


def _is_pettingzoo(env: Any) -> bool:
    space = getattr(env, "observation_space", None)
    return callable(space) and not hasattr(space, "sample")


def declared_agents(env: Any) -> list[AgentID]:
    """Returns the agents that the environment lists in advance, which may be none."""
    for name in _LISTS_OF_AGENTS:
        listed = getattr(env, name, None)
        if agents := listed() if callable(listed) else listed:
            return sorted(agents, key=str) if isinstance(agents, set | frozenset) else list(agents)
    by_agent = None if _is_pettingzoo(env) else getattr(env, "observation_spaces", None)
    return list(by_agent or ())


class DictionaryEnv:
    """Adapts RLlib's interface, with four values from `step` or five."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def reset(self, seed: int | None) -> Turn:
        result = seeded_reset(self.env, seed)
        obs, infos = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        self._check_by_agent("reset", obs, infos)
        return Turn(self._acting(obs, {}), {}, {}, infos)

    def step(self, actions: dict[AgentID, Any]) -> Turn:
        result = self.env.step(actions)
        if len(result) not in (4, 5):
            raise ConfigError(
                f"{type(self.env).__name__}.step returned {len(result)} values. Wanted five: "
                "observations, rewards, terminateds, truncateds, infos."
            )
        self._check_by_agent("step", *result)
        obs, rewards, terminateds, truncateds, infos = (
            result if len(result) == 5 else _with_truncateds(*result)
        )
        ended = {
            agent: Ending(bool(terminateds.get(agent)), bool(truncateds.get(agent)), obs.get(agent))
            for flags in (terminateds, truncateds)
            for agent, flag in flags.items()
            if flag and agent != ALL
        }
        acting = self._acting(obs, ended)
        if over := self._over(terminateds, truncateds, ended):
            ended |= {agent: over._replace(obs=value) for agent, value in acting.items()}
            acting = {}
        if ALL in rewards:
            rewards = self._without_total(rewards)
        return Turn(acting, rewards, ended, infos, over)

    def _without_total(self, rewards: Mapping[Any, Any]) -> dict[AgentID, Any]:
        """Drops the reward for `"__all__"`, which must be the agents' sum or mean."""
        own = {agent: reward for agent, reward in rewards.items() if agent != ALL}
        total, team = sum(own.values()), rewards[ALL]
        if team and not np.isclose(team, [total, total / max(len(own), 1)], 1e-4, 1e-6).any():
            raise ConfigError(
                f"{type(self.env).__name__}.step gave {ALL!r} the reward {team}, which no agent "
                "would learn from. Give a team's reward to each of its agents."
            )
        return own

    def _acting(self, obs: Mapping[Any, Any], ended: Mapping[Any, Ending]) -> dict[AgentID, Any]:
        return {a: value for a, value in obs.items() if a not in ended and a not in _NOT_AGENTS}

    def _over(
        self, terminateds: Mapping[Any, Any], truncateds: Mapping[Any, Any], ended: Mapping
    ) -> Ending | None:
        if ALL not in terminateds and ALL not in truncateds:
            raise ConfigError(
                f"{type(self.env).__name__}.step must say whether the episode is over, with the "
                f"key {ALL!r} in its terminateds or truncateds."
            )
        flags = bool(terminateds.get(ALL)), bool(truncateds.get(ALL))
        return Ending(*flags) if any(flags) else None

    def _check_by_agent(self, method: str, *values: Any) -> None:
        for value in values:
            if not isinstance(value, dict | Mapping):
                raise ConfigError(
                    f"{type(self.env).__name__}.{method} must return dictionaries by agent id, "
                    f"but one of its values is {describe(value)}."
                )


def _with_truncateds(obs: Any, rewards: Any, dones: Any, infos: Any) -> tuple[Any, ...]:
    """Converts old Gym's four values to five. It marks a time limit in the info."""
    cut = {
        agent: True
        for agent, info in infos.items()
        if isinstance(info, Mapping) and info.get("TimeLimit.truncated")
        if dones.get(agent) or dones.get(ALL)
    }
    if cut and dones.get(ALL):
        cut[ALL] = True
    return obs, rewards, {a: done and a not in cut for a, done in dones.items()}, cut, infos


class ParallelEnv(DictionaryEnv):
    """Adapts PettingZoo's parallel interface, in which `env.agents` lists who is present."""

    def _acting(self, obs: Mapping[Any, Any], ended: Mapping[Any, Ending]) -> dict[AgentID, Any]:
        try:
            return {agent: obs[agent] for agent in self.env.agents if agent not in ended}
        except KeyError as error:
            raise ConfigError(
                f"{self.env} lists {error} among its agents, but gave it no observation."
            ) from None

    def _over(
        self, terminateds: Mapping[Any, Any], truncateds: Mapping[Any, Any], ended: Mapping
    ) -> Ending | None:
        return _last_ending(ended) if all(agent in ended for agent in self.env.agents) else None


class TurnBasedParallelEnv(ParallelEnv):
    """Adapts `turn_based_aec_to_parallel`, which observes all agents though only one acts."""

    def __init__(self, env: Any, turns: Any) -> None:
        super().__init__(env)
        self._turns = turns

    def _acting(self, obs: Mapping[Any, Any], ended: Mapping[Any, Ending]) -> dict[AgentID, Any]:
        present, selected = super()._acting(obs, ended), self._turns.agent_selection
        return {selected: present[selected]} if present else {}


class TurnBasedEnv:
    """Adapts PettingZoo's AEC interface. A step is one move; retiring an agent is no step."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def reset(self, seed: int | None) -> Turn:
        seeded_reset(self.env, seed)
        return self._next_turn({})

    def step(self, actions: dict[AgentID, Any]) -> Turn:
        [action] = actions.values()
        self.env.step(action)
        # An agent that has been retired gets no further turn, so `last` never gives its rewards.
        paid = {
            agent: reward for agent, reward in getattr(self.env, "rewards", {}).items() if reward
        }
        agents = set(self.env.agents) if paid else ()
        return self._next_turn({a: reward for a, reward in paid.items() if a not in agents})

    def _next_turn(self, rewards: dict[AgentID, Any]) -> Turn:
        env = self.env
        ended: dict[AgentID, Ending] = {}
        infos = {}
        while env.agents:
            agent = env.agent_selection
            # The reward is all that the agent has earned since it last moved.
            obs, reward, terminated, truncated, infos[agent] = env.last()
            rewards[agent] = rewards.get(agent, 0) + reward
            if not (terminated or truncated):
                return Turn({agent: obs}, rewards, ended, infos)
            if agent in ended:
                raise ConfigError(
                    f"{env} keeps {agent!r} among its agents after it has ended. Its step(None) "
                    "must remove the agent, as _was_dead_step does."
                )
            ended[agent] = Ending(bool(terminated), bool(truncated), copy.deepcopy(obs))
            env.step(None)
        return Turn({}, rewards, ended, infos, _last_ending(ended))


def _last_ending(ended: Mapping[Any, Ending]) -> Ending:
    truncated = any(ending.truncated for ending in ended.values())
    return Ending(not truncated, truncated)


AgentEnv = DictionaryEnv | TurnBasedEnv
"""An adapter whose `reset(seed)` and `step(actions)` each return a `Turn`."""


def as_agent_env(env: Any) -> AgentEnv:
    """Returns the adapter for this environment's interface."""
    check_is_env(env, "reset", "step")
    if not _is_pettingzoo(env):
        return DictionaryEnv(env)
    turns = _converted_turns(env)
    if not hasattr(env, "last"):
        return ParallelEnv(env) if turns is None else TurnBasedParallelEnv(env, turns)
    if turns is not None:
        raise ConfigError(
            f"{env} is a turn-based environment that was made parallel and then AEC again, so it "
            "asks for actions that it ignores. Give the AEC environment as it was."
        )
    return TurnBasedEnv(env)


def _converted_turns(env: Any) -> Any:
    """Returns the AEC environment inside a `turn_based_aec_to_parallel` wrapper, or None."""
    while env is not None:
        if any(cls.__name__ == "turn_based_aec_to_parallel_wrapper" for cls in type(env).__mro__):
            return env.aec_env
        own = getattr(env, "__dict__", {})
        inner = own.get("env", own.get("aec_env"))
        env = None if inner is env else inner
    return None


class AgentEnvs(EnvGroup):
    """A worker's copies of an environment with many agents. `each` holds their adapters."""

    def __init__(self, envs: Sequence[Any]) -> None:
        self.each = [as_agent_env(env) for env in envs]
        self.declared_agents = declared_agents(envs[0])
        super().__init__(envs)
