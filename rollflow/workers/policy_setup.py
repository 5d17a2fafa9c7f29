"""Working out the class, spaces and config of each of a worker's policies."""

import zlib
from collections.abc import Mapping
from typing import Any

from rollflow.batches import DEFAULT_POLICY_ID
from rollflow.core.errors import ConfigError, describe
from rollflow.core.seeding import derive_seed, global_generators_kept
from rollflow.core.settings import Config, merged
from rollflow.envs.agent_spaces import AgentSpaces, AgentSpacesInfo, fits, with_mask
from rollflow.envs.creation import is_atari
from rollflow.envs.global_state import with_state, without_state
from rollflow.envs.multi_agent import AgentID
from rollflow.offline.output import changes_rewards
from rollflow.policies import Policy
from rollflow.sampling.columns import ENV_REWARDS
from rollflow.sampling.episodes import MultiAgentEpisode
from rollflow.workers.config import SamplingConfig
from rollflow.workers.policy_specs import PolicyMapping, PolicySpec, as_specs

Specs = dict[str, PolicySpec]

WORKER_WIDE_KEYS = ("env_config", "batch_mode", "callbacks")
WITHOUT_NORMALIZERS = {
    "observation_filter": "NoFilter",
    "normalize_rewards": False,
    "freeze_filter": False,
}
# A mapping may be random, or depend on the episode's id.
_TRIAL_EPISODES = 32
_WAYS_TO_LEARN = ("learn_on_batch", "learn_epochs", "compute_gradients")


def specs_from(policy_spec: Any, listed: Specs) -> Specs:
    """Returns specs by id from a worker's `policy_spec`: specs, or a class for those `listed`."""
    if isinstance(policy_spec, Mapping):
        specs = as_specs(policy_spec)
        for name, spec in specs.items():
            if spec.policy_class is None:
                raise ConfigError(f"Policy {name!r} needs a Policy class, as there is no trainer.")
        return specs
    if not (isinstance(policy_spec, type) and issubclass(policy_spec, Policy)):
        raise ConfigError(f"A policy is given as a Policy class, not {describe(policy_spec)}.")
    return {n: s._replace(policy_class=s.policy_class or policy_spec) for n, s in listed.items()}


def policy_configs(
    specs: Specs, shared: Config, env: Any, is_alone: bool = True
) -> dict[str, dict[str, Any]]:
    """Returns each policy's config: its class's defaults, then `shared`, then its spec's.

    `is_alone` is false if the worker has other policies than these.
    """
    configs, sampling = {}, SamplingConfig.read(shared)
    for name, spec in specs.items():
        own = spec.config or {}
        config = merged(spec.policy_class.get_default_config(), shared)
        if name != DEFAULT_POLICY_ID:
            config["seed"] = derive_seed(config.get("seed"), "policy", zlib.crc32(name.encode()))
        if (len(specs) > 1 or not is_alone) and not spec.policy_class.uses_normalizers:
            config |= WITHOUT_NORMALIZERS
        for key in WORKER_WIDE_KEYS:
            if own.get(key, sampling[key]) != sampling[key]:
                raise ConfigError(f"Policy {name!r} cannot have its own {key!r}. Set it for all.")
        config = merged(config, own)
        configs[name] = config = {"seed": None, **config, **SamplingConfig.read(config)}
        if config["clip_rewards"] is None:
            config["clip_rewards"] = is_atari(config.get("env") or env)
        if shared.get("output") and changes_rewards(config):
            config["extra_columns"] = list(dict.fromkeys([*config["extra_columns"], ENV_REWARDS]))
    return configs


def able_to_learn(policies: Mapping[str, Policy]) -> list[str]:
    """Returns the default `policies_to_train`, which leaves out scripted opponents."""
    return [name for name, one in policies.items() if len(policies) == 1 or can_learn(type(one))]


def can_learn(policy_class: Any) -> bool:
    """Whether a class has any way of learning that `Policy` lacks."""
    return any(getattr(policy_class, m) is not getattr(Policy, m) for m in _WAYS_TO_LEARN)


def with_shared_spaces(specs: Specs, observation_space: Any, action_space: Any) -> Specs:
    """Fills in the spaces that specs lack, from one pair that all agents share."""
    shared = AgentSpaces(observation_space, action_space)
    return {name: _filled(name, spec, {"agent": shared}) for name, spec in specs.items()}


def fitted_to_state(spec: PolicySpec, state_space: Any) -> PolicySpec:
    """Returns the spec with room for the state in its observations, or given None without."""
    space = without_state(spec.observation_space)
    return spec._replace(
        observation_space=space if state_space is None else with_state(space, state_space)
    )


def with_agents_spaces(
    specs: Specs, seen: AgentSpacesInfo, mapping: PolicyMapping, shared: Config
) -> Specs:
    """Fills in each policy's spaces from its agents. Tries the mapping only if they differ."""
    played = dict.fromkeys(specs, seen.agents)
    first = next(iter(seen.agents.values()), None)
    lacks_spaces = any(
        s.observation_space is None or s.action_space is None for s in specs.values()
    )
    if lacks_spaces and any(s != first for s in seen.agents.values()):
        played = _agents_by_policy(seen, mapping)
    filled = {name: _filled(name, spec, played[name]) for name, spec in specs.items()}
    for name, spec in filled.items():
        if seen.masks_in_info:
            spec = spec._replace(observation_space=with_mask(*spec[1:3]))  # type: ignore[arg-type]
        config = {**spec.policy_class.get_default_config(), **shared, **(spec.config or {})}
        if spec.policy_class.wants_state(config):
            spec = fitted_to_state(spec, seen.state_space())
        filled[name] = spec
    return filled


def _agents_by_policy(
    seen: AgentSpacesInfo, mapping: PolicyMapping
) -> dict[str, dict[Any, AgentSpaces]]:
    played: dict[str, dict[Any, AgentSpaces]] = {name: {} for name in mapping.policy_ids}
    with global_generators_kept():
        for number in range(_TRIAL_EPISODES):
            episode = MultiAgentEpisode(number, 0, {})
            for agent, spaces in seen.agents.items():
                try:
                    played[mapping(agent, episode, None)][agent] = spaces
                except ConfigError:
                    raise
                except Exception as error:
                    raise ConfigError(
                        "The agents' spaces differ, so 'policy_mapping_fn' was tried on a blank "
                        f"episode with no worker, and raised {error!r}. Give each PolicySpec its "
                        "spaces instead."
                    ) from error
    return played


def _filled(name: str, spec: PolicySpec, agents: Mapping[AgentID, AgentSpaces]) -> PolicySpec:
    found = {}
    for key in AgentSpaces._fields:
        if getattr(spec, key) is not None:
            continue
        known = [(a, getattr(s, key)) for a, s in agents.items() if getattr(s, key) is not None]
        if not known:
            why = "the environment declares none" if agents else "no known agent is mapped to it"
            raise ConfigError(
                f"The {key} of policy {name!r} cannot be inferred, since {why}. "
                "Give it in the policy's PolicySpec."
            )
        first, found[key] = known[0]
        for agent, space in known:
            # Actions are clipped to the policy's bounds, so those must be every agent's.
            if not (space == found[key] if key == "action_space" else fits(space, found[key])):
                raise ConfigError(
                    f"Policy {name!r} plays {first!r}, whose {key} is {found[key]}, and {agent!r}, "
                    f"whose is {space}. Give them different policies in 'multiagent'."
                )
    return spec._replace(**found)
