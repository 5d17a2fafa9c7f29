"""Merging what workers measure as they go: normalizers' moments and models' buffers.

No gradient moves these, so they come with a worker's items, and are merged before weights are sent.
"""

import functools
from collections.abc import Collection, Mapping
from typing import Any

from rollflow.models.normalizers import PREFIX
from rollflow.workers.weights import PackedWeights, Snapshot


def is_trained(local: Any, policy_id: str) -> bool:
    """Returns whether the plan updates this policy.

    If no policy has learned in this process, the workers may, and `policies_to_train` decides.
    """
    if local.policy_map[policy_id].learned_version is not None:
        return True
    none_has_learned = all(p.learned_version is None for p in local.policy_map.values())
    return none_has_learned and local.is_policy_to_train(policy_id)


def changes_on_workers(policy: Any) -> bool:
    """Returns whether the workers' copies of a local policy may have statistics to collect."""
    # Where it learns here, the workers' buffers do not move.
    moves = policy.buffers is not None and policy.buffers.may_move()
    return bool(policy.normalizers.moments) or (moves and not policy.buffers.ever_moved)


def add_statistics(local: Any, statistics: Mapping[str, Any]) -> None:
    """Gives the local policies a worker's `take_statistics`, without waiting for a learner thread.

    The moments stay pending until `merge_statistics`.
    """
    for name, (moments, buffers) in statistics.items():
        if (policy := local.policy_map.get(name)) is not None:  # It may have been removed.
            policy.lock.when_free(functools.partial(_add, policy, moments, buffers))


def _add(policy: Any, moments: Mapping[str, Any], buffers: Mapping[str, Any]) -> None:
    with policy.lock:
        policy.normalizers.add_pending(moments)
        if buffers:
            policy.buffers.set(buffers)


def merge_statistics(local: Any, policies: Collection[str] | None = None) -> None:
    """Merges the local policies' pending moments. Those of one that is not being trained wait."""
    for name in local.policies_to_train if policies is None else policies:
        policy = local.get_policy(name)
        policy.finish_learning()
        if policy.normalizers.moments and is_trained(local, name):
            with policy.lock:
                policy.normalizers.merge(policy.normalizers.take_pending())


def statistics_snapshot(local: Any) -> Snapshot:
    """Returns a snapshot of the local policies' statistics, without their other weights."""
    packed = {}
    for name, policy in local.policy_map.items():
        buffers = policy.buffers.get() if policy.buffers else {}
        packed[name] = PackedWeights.of(policy.normalizers.get_weights() | buffers, None)
    return Snapshot(packed)


def set_statistics(policy: Any, statistics: Mapping[str, Any]) -> None:
    """Sets the normalizers' moments, and those buffers that the policy's learning does not move."""
    policy.normalizers.set_weights(statistics)
    if (buffers := policy.buffers) is not None:
        buffers.set({n: w for n, w in statistics.items() if n not in buffers.ever_moved})


def without_statistics(policy: Any, weights: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of a policy's `weights` that are neither normalizer moments nor buffers."""
    buffers = policy.buffers.get() if policy.buffers else {}
    return {n: w for n, w in weights.items() if not n.startswith(PREFIX) and n not in buffers}
