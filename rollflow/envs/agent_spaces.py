"""Which spaces an environment's agents have, and whether they fit a policy's."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from gymnasium.spaces import Box

from rollflow.core.errors import ConfigError
from rollflow.envs.multi_agent import AgentEnv, AgentID, declared_agents
from rollflow.envs.spaces import ACTION_MASK, SpaceLayout, as_gymnasium_space, has_action_mask
from rollflow.envs.wrappers import flat_mask

_UNMASKED = "observations"


class AgentSpaces(NamedTuple):
    """Either is None if the environment does not say."""

    observation_space: Space | None
    action_space: Space | None


class AgentSpacesInfo(NamedTuple):
    """The agents that are declared or are there at the start."""

    agents: dict[AgentID, AgentSpaces]
    masks_in_info: bool
    acting_at_once: int


def inspect_agents(adapted: AgentEnv, seed: int | None) -> AgentSpacesInfo:
    """Resets the environment, since only then do some show their agents and masks."""
    env, turn = adapted.env, adapted.reset(seed)
    agents = dict.fromkeys([*declared_agents(env), *turn.obs])
    masked = any(mask_in(info) is not None for info in turn.infos.values())
    return AgentSpacesInfo(
        {agent: spaces_of(env, agent) for agent in agents}, masked, len(turn.obs)
    )


def spaces_of(env: Any, agent: AgentID) -> AgentSpaces:
    return AgentSpaces(*(_space_of(env, agent, name) for name in AgentSpaces._fields))


def _space_of(env: Any, agent: AgentID, name: str) -> Space | None:
    for layer in (env, getattr(env, "unwrapped", env)):
        shared = getattr(layer, name, None)
        if callable(shared):
            return as_gymnasium_space(shared(agent))
        for by_agent in (getattr(layer, f"{name}s", None), shared):
            by_agent = getattr(by_agent, "spaces", by_agent)
            if isinstance(by_agent, Mapping) and agent in by_agent:
                return as_gymnasium_space(by_agent[agent])
        if shared is not None:
            return as_gymnasium_space(shared)
        if getter := getattr(layer, f"get_{name}", None):
            try:
                return as_gymnasium_space(getter(agent))
            except (KeyError, TypeError, AttributeError):  # RLlib's, when none is declared.
                return None
    return None


def mask_in(info: Any) -> Any:
    return info.get(ACTION_MASK) if isinstance(info, dict | Mapping) else None


def with_mask(observation_space: Space, action_space: Space) -> Space:
    """The observation space with room for a mask, if it has none and the actions can take one."""
    if isinstance(action_space, spaces.Discrete):
        size = int(action_space.n)
    elif isinstance(action_space, spaces.MultiDiscrete):
        size = int(action_space.nvec.sum())
    else:
        return observation_space
    if has_action_mask(observation_space):
        return observation_space
    return spaces.Dict({_UNMASKED: observation_space, ACTION_MASK: spaces.MultiBinary(size)})


def masked_observation(obs: Any, info: Any, space: Any) -> Any:
    """`obs` as a value of `with_mask`'s space. Without a mask, every action is legal."""
    if isinstance(obs, dict | Mapping) and ACTION_MASK in obs:
        return obs
    mask, room = mask_in(info), space[ACTION_MASK]
    mask = np.ones(room.shape, np.int8) if mask is None else flat_mask(mask)
    return {_unmasked_key(space): obs, ACTION_MASK: mask}


def _unmasked_key(space: Any) -> str:
    """The one beside the mask. PettingZoo's name for it is not RLlib's."""
    return "observation" if "observation" in space.spaces else _UNMASKED


def fits(own: Space | None, policys: Space) -> bool:
    """Whether values of an agent's space are laid out as the policy's are. Bounds may differ."""
    if own is None or own is policys:
        return True
    if has_action_mask(policys) and not has_action_mask(own):
        policys = getattr(policys, "spaces", {}).get(_unmasked_key(policys), policys)
    return _outline(own) == _outline(policys)


def _outline(space: Space) -> list[Any]:
    layout = SpaceLayout(as_gymnasium_space(space))
    return [
        (
            path,
            leaf.shape,
            *(np.ravel(getattr(leaf, n, ())).tolist() for n in ("n", "nvec", "start")),
        )
        for path, leaf in zip(layout.paths, layout.leaves, strict=True)
    ]


def check_agent_fits(agent: AgentID, spaces: AgentSpaces, name: str, policy: Any) -> None:
    for key, own in spaces._asdict().items():
        if not fits(own, getattr(policy, key)):
            raise ConfigError(
                f"The agent {agent!r} is mapped to policy {name!r}, but its {key} is {own} and "
                f"the policy's is {getattr(policy, key)}."
            )


def check_actions_within(agent: AgentID, spaces: AgentSpaces, name: str, policy: Any) -> None:
    """With many agents, actions are clipped to the policy's bounds alone."""
    if spaces.action_space is None:
        return
    own_leaves = SpaceLayout(spaces.action_space, "actions").leaves
    for own, policys in zip(own_leaves, policy.action_layout.leaves, strict=True):
        if not (isinstance(own, Box) and isinstance(policys, Box)):
            continue
        low, high = policys.low.astype(own.dtype), policys.high.astype(own.dtype)
        if np.any(low < own.low) or np.any(high > own.high):
            raise ConfigError(
                f"The agent {agent!r} is mapped to policy {name!r}, whose actions in {policys} "
                f"may lie outside its own {own}. Give it a policy with its bounds."
            )
