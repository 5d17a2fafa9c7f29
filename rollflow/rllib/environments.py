"""The base classes of RLlib 1.x's environments, whose `step` returns four values."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium

from rollflow.envs import creation
from rollflow.envs.agent_spaces import spaces_of
from rollflow.envs.multi_agent import ALL, Turn, as_agent_env, declared_agents
from rollflow.envs.wrappers import as_gymnasium_env
from rollflow.rllib.members import with_advice
from rollflow.rllib.spaces import for_both_libraries

ENV_STATE = "state"
TIME_LIMIT = "TimeLimit.truncated"


class EnvContext(creation.EnvContext):
    """`env_config`, with attributes that say which copy of the environment is being made."""

    def __init__(
        self,
        env_config: Mapping[str, Any] | None = None,
        worker_index: int = 0,
        vector_index: int = 0,
        remote: bool = False,
        num_workers: int | None = None,
    ) -> None:
        super().__init__(env_config, worker_index, vector_index)
        self.remote, self.num_workers = remote, num_workers

    def copy_with_overrides(self, env_config: Any = None, **attributes: Any) -> "EnvContext":
        """Returns a copy with other settings or attributes."""
        context = EnvContext(copy.deepcopy(dict(self)) if env_config is None else env_config)
        vars(context).update(vars(self), **{k: v for k, v in attributes.items() if v is not None})
        return context

    def set_defaults(self, defaults: Mapping[str, Any]) -> None:
        """Adds the settings that it lacks."""
        self.update({**defaults, **self})


class _Env:
    observation_space: Any = None
    action_space: Any = None
    metadata: Any = {"render.modes": []}  # noqa: RUF012
    reward_range = -float("inf"), float("inf")
    spec = None

    def seed(self, seed: int | None = None) -> Any:
        """Override it to seed the environment."""

    def close(self) -> None:
        """Releases what the environment holds."""

    @property
    def unwrapped(self) -> Any:
        """The environment without its wrappers."""
        return self


class TaskSettableEnv(_Env):
    """The base of environments with `get_task` and `set_task`, which `env_task_fn` uses."""


@with_advice
class MultiAgentEnv(_Env):
    """The base of environments whose values are dictionaries by agent id."""

    def __init__(self) -> None:
        self._agent_ids: Any = getattr(self, "_agent_ids", set())

    def get_agent_ids(self) -> set[Any]:
        """Returns the agents that it lists in `_agent_ids`."""
        return set(getattr(self, "_agent_ids", ()))

    def _sampled(self, name: str, agents: Any) -> dict[Any, Any]:
        agents = self.get_agent_ids() if agents is None else agents
        return {a: getattr(spaces_of(self, a), name).sample() for a in agents if a != ALL}

    def observation_space_sample(self, agent_ids: Any = None) -> dict[Any, Any]:
        """Returns a random observation for each of these agents, or of all."""
        return self._sampled("observation_space", agent_ids)

    def action_space_sample(self, agent_ids: Any = None) -> dict[Any, Any]:
        """Returns a random action for each of these agents, or of all."""
        return self._sampled("action_space", agent_ids)


class OldInterface(_Env):
    """Shows one of Gymnasium's environments as Gym had them, with four values from `step`."""

    def __init__(self, env: gymnasium.Env) -> None:
        self.env, self._seed = env, None
        self.observation_space = for_both_libraries(env.observation_space)
        self.action_space = for_both_libraries(env.action_space)

    def seed(self, seed: Any = None) -> None:
        self._seed = seed

    def reset(self) -> Any:
        seed, self._seed = self._seed, None
        return self.env.reset(seed=seed)[0]

    def step(self, action: Any) -> tuple[Any, ...]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        info = {**info, TIME_LIMIT: True} if truncated and not terminated else info
        return obs, reward, terminated or truncated, info

    def close(self) -> None:
        self.env.close()

    @property
    def unwrapped(self) -> Any:
        return self.env.unwrapped


def make_multi_agent(env_name_or_creator: str | Callable[..., Any]) -> type[MultiAgentEnv]:
    """Returns a class in which each of `num_agents` agents plays a copy of this environment."""

    class MultiEnv(MultiAgentEnv):
        def __init__(self, config: Mapping[str, Any] | None = None) -> None:
            config = copy.copy(config or {})
            count, make = config.pop("num_agents", 1), env_name_or_creator  # type: ignore[attr-defined]
            each = (
                gymnasium.make(make) if isinstance(make, str) else make(config)
                for _ in range(count)
            )
            self.agents = [OldInterface(as_gymnasium_env(env)) for env in each]
            self.observation_space = self.agents[0].observation_space
            self.action_space = self.agents[0].action_space
            self._agent_ids, self.dones = set(range(count)), set[int]()

        def seed(self, seed: int | None = None) -> None:
            for index, env in enumerate(self.agents):
                env.seed(None if seed is None else seed + index)

        def reset(self) -> dict[int, Any]:
            self.dones = set()
            return {index: env.reset() for index, env in enumerate(self.agents)}

        def step(self, actions: Mapping[int, Any]) -> tuple[dict[Any, Any], ...]:
            steps = {index: self.agents[index].step(action) for index, action in actions.items()}
            obs, rewards, dones, infos = ({i: s[n] for i, s in steps.items()} for n in range(4))
            self.dones |= {index for index, done in dones.items() if done}
            return obs, rewards, dones | {ALL: len(self.dones) == len(self.agents)}, infos

    return MultiEnv


def as_four_values(turn: Turn) -> tuple[dict[Any, Any], ...]:
    """Returns a step's outcome as RLlib 1.x's environments give it."""
    obs = {a: end.obs for a, end in turn.ended.items() if end.obs is not None} | dict(turn.obs)
    cut = [agent for agent, end in turn.ended.items() if end.truncated and not end.terminated]
    infos = dict(turn.infos) | {a: {**turn.infos.get(a, {}), TIME_LIMIT: True} for a in cut}
    return obs, dict(turn.rewards), dict.fromkeys(turn.ended, True) | {ALL: bool(turn.over)}, infos


class PettingZooEnv(MultiAgentEnv):
    """Shows a PettingZoo environment, turn-based or parallel, as a `MultiAgentEnv`."""

    def __init__(self, env: Any) -> None:
        self.env, self._turns, self._seed = env, as_agent_env(env), None
        self._agent_ids = agents = declared_agents(env)
        self.observation_spaces = {agent: env.observation_space(agent) for agent in agents}
        self.action_spaces = {agent: env.action_space(agent) for agent in agents}
        self.observation_space = for_both_libraries(env.observation_space(agents[0]))
        self.action_space = for_both_libraries(env.action_space(agents[0]))

    def seed(self, seed: Any = None) -> None:
        self._seed = seed

    def reset(self) -> dict[Any, Any]:
        seed, self._seed = self._seed, None
        return dict(self._turns.reset(seed).obs)

    def step(self, actions: dict[Any, Any]) -> tuple[dict[Any, Any], ...]:
        return as_four_values(self._turns.step(actions))

    def close(self) -> None:
        self.env.close()


class VectorEnv(_Env):
    """The base of environments that step `num_envs` copies at once.

    A subclass defines `vector_reset()`, `reset_at(index)` and `vector_step(actions)`.
    """

    def __init__(self, observation_space: Any, action_space: Any, num_envs: int) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.num_envs = num_envs

    def get_sub_environments(self) -> list[Any]:
        """Returns the copies, if it has any."""
        return []


class BaseEnv:
    """What callbacks get as `base_env`: a way to reach a worker's environments."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker

    def get_sub_environments(self, as_dict: bool = False) -> Any:
        """Returns the worker's environments, in the order of `env_index`."""
        envs = self._worker.foreach_env(lambda env: env)
        return dict(enumerate(envs)) if as_dict else envs

    get_unwrapped = get_sub_environments
    envs = property(get_sub_environments)
