"""What happens to a fragment of many agents between sampling and leaving its worker."""

from collections.abc import Mapping, Sequence
from typing import Any

from rollflow.batches import MultiAgentBatch, SampleBatch
from rollflow.sampling.choices import AgentRef
from rollflow.sampling.postprocessing import checked, overrides_trajectory

Originals = dict[Any, tuple[Any, SampleBatch]]


def postprocess_agents(
    worker: Any, batch: MultiAgentBatch, seats: Mapping[str, Sequence[AgentRef]]
) -> MultiAgentBatch:
    """`seats` says whose each segment of a policy's rows is."""
    hooks, policies, batches = worker.hooks, worker.policy_map, batch.policy_batches
    follows = hooks.postprocess or any(overrides_trajectory(type(policies[n])) for n in batches)
    originals = _by_episode(policies, batches, seats) if follows else {}
    for name, rows in batches.items():
        per_trajectory = overrides_trajectory(type(policies[name]))
        if not per_trajectory:
            rows = checked(policies[name].postprocess_fragment(rows))
        if per_trajectory or hooks.postprocess:
            pairs = zip(seats[name], rows.split_by_segment(), strict=True)
            rows = SampleBatch.concat_samples(
                [_trajectory(worker, s, part, originals[s[0].episode_id]) for s, part in pairs]
            )
        batches[name] = rows
    if hooks.sample_end is not None:
        hooks.sample_end(samples=batch, worker=worker)
    return batch


def _by_episode(
    policies: Mapping[str, Any],
    batches: Mapping[str, SampleBatch],
    seats: Mapping[str, Sequence[AgentRef]],
) -> dict[int, Originals]:
    """Copies, so that what an agent sees of the others does not depend on who went first."""
    episodes: dict[int, Originals] = {}
    for name, rows in batches.items():
        for (episode, agent), part in zip(seats[name], rows.copy().split_by_segment(), strict=True):
            agents = episodes.setdefault(episode.episode_id, {})
            if agent.agent_id in agents:  # It left and came back.
                part = agents[agent.agent_id][1].concat(part)
            agents[agent.agent_id] = policies[name], part
    return episodes


def _trajectory(
    worker: Any, seat: AgentRef, batch: SampleBatch, originals: Originals
) -> SampleBatch:
    episode, agent = seat
    policy = worker.policy_map[agent.policy_id]
    if overrides_trajectory(type(policy)):
        others = {other: pair for other, pair in originals.items() if other != agent.agent_id}
        batch = checked(policy.postprocess_trajectory(batch, others, episode))
    if worker.hooks.postprocess is not None:
        worker.hooks.postprocess(
            episode=episode,
            postprocessed_batch=batch,
            policy_id=agent.policy_id,
            worker=worker,
            policies=worker.policy_map,
            agent_id=agent.agent_id,
            original_batches=originals,
        )
    return batch
