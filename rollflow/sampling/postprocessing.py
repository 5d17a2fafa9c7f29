"""Postprocessing a sampled batch, by its policies and by the user's callbacks."""

from collections.abc import Mapping
from typing import Any

from rollflow.batches import Batch, MultiAgentBatch, SampleBatch, per_policy
from rollflow.batches.sample_batch import with_policy_batches
from rollflow.core.errors import ConfigError, describe
from rollflow.envs.multi_agent import AgentID
from rollflow.policies import Policy
from rollflow.sampling.callbacks import Hooks

Owners = Mapping[tuple[int, int | None], tuple[Any, AgentID]]
"""The episode and agent id of each `(eps_id, agent_index)`. A lone agent's are both None."""

_Originals = dict[int, dict[AgentID, tuple[Policy, SampleBatch]]]


def works_per_trajectory(policy_class: type[Policy], hooks: Hooks) -> bool:
    """Returns whether a policy's rows must be split into trajectories for postprocessing.

    Raises `ConfigError` for a `postprocess_fragment` that would never run.
    """
    if not overrides_trajectory(policy_class):
        return hooks.postprocess is not None
    for cls in policy_class.__mro__:
        if "postprocess_trajectory" in vars(cls):
            break
        if "postprocess_fragment" in vars(cls):
            raise ConfigError(
                f"{cls.__name__}.postprocess_fragment would never run, because a base class works "
                "per trajectory. Override postprocess_trajectory instead."
            )
    return True


def overrides_trajectory(policy_class: type[Policy]) -> bool:
    return policy_class.postprocess_trajectory is not Policy.postprocess_trajectory


def postprocess(worker: Any, batch: Batch, owners: Owners) -> Batch:
    """Returns the batch after each policy's postprocessing, and the callbacks that follow it."""
    hooks, policies, batches = worker.hooks, worker.policy_map, dict(per_policy(batch))
    overriding = [name for name in batches if overrides_trajectory(type(policies[name]))]
    originals: _Originals = {}
    if isinstance(batch, MultiAgentBatch) and (overriding or hooks.postprocess):
        originals = _originals(policies, batches, owners)
    for name, rows in batches.items():
        if name not in overriding:
            rows = _checked(policies[name].postprocess_fragment(rows))
        if name in overriding or hooks.postprocess:
            parts = rows.split_by_segment()
            parts = [_trajectory(worker, name, part, owners, originals) for part in parts]
            rows = SampleBatch.concat_samples(parts)
        batches[name] = rows
    batch = with_policy_batches(batch, batches)
    if hooks.sample_end is not None:
        hooks.sample_end(samples=batch, worker=worker)
    return batch


def _owner(trajectory: SampleBatch, owners: Owners) -> tuple[Any, AgentID]:
    episode_id, agents = trajectory[SampleBatch.EPS_ID][0], trajectory.get(SampleBatch.AGENT_INDEX)
    if (episode_id, None) in owners or agents is None:
        return owners.get((episode_id, None), (None, None))
    return owners[episode_id, agents[0]]


def _originals(
    policies: Mapping[str, Policy], batches: Mapping[str, SampleBatch], owners: Owners
) -> _Originals:
    """Returns copies of each agent's rows, by episode, from before any postprocessing.

    So what an agent sees of the others does not depend on which was postprocessed first.
    """
    episodes: _Originals = {}
    for name, rows in batches.items():
        for part in rows.copy().split_by_segment():
            episode, agent_id = _owner(part, owners)
            agents = episodes.setdefault(episode.episode_id, {})
            if agent_id in agents:  # It left and came back.
                part = agents[agent_id][1].concat(part)
            agents[agent_id] = policies[name], part
    return episodes


def _trajectory(
    worker: Any, policy_id: str, batch: SampleBatch, owners: Owners, originals: _Originals
) -> SampleBatch:
    policy, (episode, agent_id) = worker.policy_map[policy_id], _owner(batch, owners)
    agents = originals[episode.episode_id] if originals else {}
    if overrides_trajectory(type(policy)):
        others = {other: pair for other, pair in agents.items() if other != agent_id}
        batch = _checked(policy.postprocess_trajectory(batch, others, episode))
    if worker.hooks.postprocess is not None:
        worker.hooks.postprocess(
            episode=episode,
            postprocessed_batch=batch,
            policy_id=policy_id,
            worker=worker,
            policies=worker.policy_map,
            **({"agent_id": agent_id, "original_batches": agents} if agents else {}),
        )
    return batch


def _checked(batch: Any) -> SampleBatch:
    if not isinstance(batch, SampleBatch):
        raise TypeError(f"Postprocessing must return the SampleBatch, not {describe(batch)}.")
    return batch
