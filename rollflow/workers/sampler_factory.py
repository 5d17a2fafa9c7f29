"""Making a worker's environments and sampler, and reading the environments' spaces."""

from collections.abc import Iterable
from typing import Any

from rollflow.batches import DEFAULT_POLICY_ID
from rollflow.core.errors import ConfigError
from rollflow.envs.agent_spaces import (
    AgentSpaces,
    AgentSpacesInfo,
    check_agent_fits,
    inspect_agents,
    spaces_of,
)
from rollflow.envs.creation import EnvContext, EnvCreator
from rollflow.envs.external import LONE_AGENT, ExternalEnvs
from rollflow.envs.multi_agent import AgentEnvs
from rollflow.envs.vector import Envs, open_envs
from rollflow.policies import Policy
from rollflow.sampling.postprocessing import works_per_trajectory
from rollflow.sampling.sampler import Sampler
from rollflow.workers.policy_setup import Specs, with_shared_spaces
from rollflow.workers.policy_specs import PolicyMapping


def open_sampler(
    worker: Any,
    creator: EnvCreator,
    context: EnvContext,
    classes: Iterable[type[Policy]],
    length: int,
    restart_count: int,
    envs: Envs | AgentEnvs | None = None,
) -> Sampler:
    """Returns a sampler for policies of these classes. Without `envs`, it makes new ones."""
    hooks = worker.hooks
    per_trajectory = [works_per_trajectory(cls, hooks) for cls in classes]
    follows = any([*per_trajectory, hooks.episode_start, hooks.episode_step, hooks.episode_end])
    envs = open_envs(creator, context) if envs is None else envs
    try:
        if not isinstance(envs, AgentEnvs):
            _check_suits_one_agent(worker.policy_mapping)
        if context.num_envs not in (1, envs.num_envs):
            raise ConfigError(
                f"num_envs is {context.num_envs}, but the vector environment has {envs.num_envs}."
            )
    except ConfigError:
        envs.close()
        raise
    return Sampler(envs, worker, length, context.seed, restart_count, follows)


def _check_suits_one_agent(mapping: PolicyMapping) -> None:
    if mapping.policy_ids != [DEFAULT_POLICY_ID] or mapping.function is not None:
        raise ConfigError(
            "The environment has one agent, so it has no use for a 'policy_mapping_fn', or for "
            f"policies other than {DEFAULT_POLICY_ID!r}. One with many agents is PettingZoo's, "
            "or a subclass of rollflow.envs.MultiAgentEnv."
        )


def specs_for_one_agent(
    specs: Specs, envs: Envs, mapping: PolicyMapping, config: dict[str, Any]
) -> Specs:
    """Returns `specs` with the environment's spaces filled in, after checking that they fit.

    If the environment has privileged observations, it sets `model.policy_obs` in `config`.
    """
    _check_suits_one_agent(mapping)
    if envs.policy_obs and not config.get("model", {}).get("policy_obs"):
        config["model"] = {**config.get("model", {}), "policy_obs": envs.policy_obs}
    spaces = AgentSpaces(envs.observations.space, envs.actions.space)
    specs = with_shared_spaces(specs, *spaces)
    check_agent_fits("agent", spaces, DEFAULT_POLICY_ID, specs[DEFAULT_POLICY_ID])
    return specs


def inspect_a_copy(creator: EnvCreator, context: EnvContext) -> AgentSpacesInfo:
    """Reads the agents' spaces from a new environment, so that sampling ones are not reset."""
    envs: Any = open_envs(creator, context, only_first=True)
    return inspect_and_close(envs, context.seed)


def inspect_and_close(envs: AgentEnvs, seed: int | None) -> AgentSpacesInfo:
    """Reads the agents' spaces from the first of `envs`, and closes them all."""
    try:
        if isinstance(envs, ExternalEnvs):
            agents = envs.declared_agents or [LONE_AGENT]
            return AgentSpacesInfo({one: spaces_of(envs.env, one) for one in agents}, False, 1)
        return inspect_agents(envs.each[0], seed)
    finally:
        envs.close()
