"""Which spaces an environment's agents have, and whether they fit a policy's."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from gymnasium.spaces import Box

from rollflow.core.errors import ConfigError
from rollflow.envs.global_state import needed, state_space_of, without_state
from rollflow.envs.multi_agent import AgentEnv, AgentID, declared_agents
from rollflow.envs.spaces import ACTION_MASK, SpaceLayout, as_gymnasium_space, has_action_mask
from rollflow.envs.wrappers import flat_mask, mask_space

_UNMASKED = "observations"


class AgentSpaces(NamedTuple):
    """An agent's spaces. Either is None if the environment does not declare it."""

    observation_space: Space | None
    action_space: Space | None


class AgentSpacesInfo(NamedTuple):
    """The spaces of the agents that are declared or present after a reset, and how they act."""

    agents: dict[AgentID, AgentSpaces]
    masks_in_info: bool
    acting_at_once: int
    state: Space | str = "this one starts its own episodes"
    """The space of the environment's `state()`, or why it has none."""

    def state_space(self) -> Space:
        """Returns the state's space, or raises `ConfigError` if there is none."""
        return needed(self.state)


def inspect_agents(adapted: AgentEnv, seed: int | None) -> AgentSpacesInfo:
    """Resets the environment and reads its agents' spaces. Some show them only then."""
    env, turn = adapted.env, adapted.reset(seed)
    agents = {agent: spaces_of(env, agent) for agent in [*declared_agents(env), *turn.obs]}
    masked = any(mask_in(info) is not None for info in turn.infos.values())
    return AgentSpacesInfo(agents, masked, len(turn.obs), state_space_of(env))


def spaces_of(env: Any, agent: AgentID) -> AgentSpaces:
    """Returns an agent's spaces, in whichever way the environment declares them."""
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
    """Returns the action mask in an agent's info, or None."""
    return info.get(ACTION_MASK) if isinstance(info, dict | Mapping) else None


def with_mask(observation_space: Space, action_space: Space) -> Space:
    """Adds room for a mask to the observation space, if it has none and the actions allow it."""
    mask = mask_space(action_space)
    if mask is None or has_action_mask(observation_space):
        return observation_space
    return spaces.Dict({_UNMASKED: observation_space, ACTION_MASK: mask})


def masked_observation(obs: Any, info: Any, space: Any) -> Any:
    """Returns `obs` as a value of `with_mask`'s space. Without a mask, every action is legal."""
    if isinstance(obs, dict | Mapping) and ACTION_MASK in obs:
        return obs
    mask, room = mask_in(info), space[ACTION_MASK]
    mask = np.ones(room.shape, np.int8) if mask is None else flat_mask(mask)
    return {_unmasked_key(space): obs, ACTION_MASK: mask}


def _unmasked_key(space: Any) -> str:
    """Returns the key beside the mask, which PettingZoo and RLlib name differently."""
    return "observation" if "observation" in space.spaces else _UNMASKED


def fits(own: Space | None, wanted: Space) -> bool:
    """Returns whether an agent's space has the layout that a policy wants. Bounds may differ."""
    if own is None or own is wanted:
        return True
    own, wanted = without_state(own), without_state(wanted)
    if has_action_mask(wanted) and not has_action_mask(own):
        wanted = getattr(wanted, "spaces", {}).get(_unmasked_key(wanted), wanted)
    return _outline(own) == _outline(wanted)


def _outline(space: Space) -> list[Any]:
    """Returns each leaf's path, shape and categories."""
    layout, outline = SpaceLayout(as_gymnasium_space(space)), []
    for path, leaf in zip(layout.paths, layout.leaves, strict=True):
        categories = [np.ravel(getattr(leaf, name, ())).tolist() for name in ("n", "nvec", "start")]
        outline.append((path, leaf.shape, categories))
    return outline


def check_agent_fits(agent: AgentID, spaces: AgentSpaces, name: str, policy: Any) -> None:
    """Raises `ConfigError` unless the agent's spaces fit those of the policy called `name`."""
    for key, own in spaces._asdict().items():
        if not fits(own, getattr(policy, key)):
            raise ConfigError(
                f"The agent {agent!r} is mapped to policy {name!r}, but its {key} is {own} and "
                f"the policy's is {getattr(policy, key)}."
            )


def check_actions_within(agent: AgentID, spaces: AgentSpaces, name: str, policy: Any) -> None:
    """Raises `ConfigError` if the policy's action bounds are wider than the agent's.

    With many agents, actions are clipped to the policy's bounds alone.
    """
    if spaces.action_space is None:
        return
    own_leaves = SpaceLayout(spaces.action_space, "actions").leaves
    for own, wanted in zip(own_leaves, policy.action_layout.leaves, strict=True):
        if not (isinstance(own, Box) and isinstance(wanted, Box)):
            continue
        low, high = wanted.low.astype(own.dtype), wanted.high.astype(own.dtype)
        if np.any(low < own.low) or np.any(high > own.high):
            raise ConfigError(
                f"The agent {agent!r} is mapped to policy {name!r}, whose actions in {wanted} "
                f"may lie outside its own {own}. Give it a policy with its bounds."
            )
