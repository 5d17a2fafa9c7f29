"""Joining remote workers' learners into a group that averages every gradient."""

import asyncio
import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from rollflow.dataflow.links import link_of
from rollflow.dataflow.waiting import LOST, ActorCall
from rollflow.policies.gradient_policy import GradientPolicy
from rollflow.workers.calls import results_of
from rollflow.workers.rollout_worker import RolloutWorker

# A peer may be sampling slow episodes, or compiling, while the others wait for it.
_PATIENCE_S = 1800.0


class Rendezvous:
    """Where the peers leave their addresses for each other."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}
        self._arrived: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)

    async def put(self, key: str, value: bytes) -> None:
        self._values[key] = value
        self._arrived[key].set()

    async def get(self, key: str) -> bytes:
        await self._arrived[key].wait()
        return self._values[key]


def join_as_peers(actors: Sequence[Any], policy_ids: Sequence[str]) -> bool:
    """Joins the actors' learners of these policies into groups. On one machine they use loopback.

    Returns False if a worker failed meanwhile, and is being restarted.
    """
    import ray

    addresses = results_of(actors, "apply", _leave_and_locate)
    if len(addresses) < len(actors):
        return False
    rendezvous: Any = ray.remote(num_cpus=0)(Rendezvous).remote()
    try:
        shared = len(actors), len(set(addresses)) == 1, rendezvous
        joining = {
            actor.apply.remote(_join, policy_ids, rank, *shared): link_of(actor)
            for rank, actor in enumerate(actors)
        }
        while joining:  # The first failure ends it at once, since the rest wait for that peer.
            [done], _ = ray.wait(list(joining))
            if joining.pop(done).result_of(ActorCall(done)) is LOST:
                return False
    finally:
        ray.kill(rendezvous)
    return True


def leave_peers(worker: RolloutWorker) -> None:
    for policy in worker.policy_map.values():
        if isinstance(policy, GradientPolicy):
            policy.learner.leave_peers()


def _leave_and_locate(worker: RolloutWorker) -> str:
    leave_peers(worker)
    return _node_address()


def _node_address() -> str:
    import ray

    own = ray.get_runtime_context().get_node_id()
    return next(node["NodeManagerAddress"] for node in ray.nodes() if node["NodeID"] == own)


def _join(
    worker: RolloutWorker,
    policy_ids: Sequence[str],
    rank: int,
    size: int,
    one_machine: bool,
    rendezvous: Any,
) -> None:
    import ray

    worker.on_stop(lambda: leave_peers(worker))
    for name in policy_ids:
        policy: Any = worker.get_policy(name)
        connect = functools.partial(
            policy.backend.Peers,
            rank,
            size,
            None if one_machine else _node_address(),
            lambda key, value, name=name: ray.get(rendezvous.put.remote(f"{name}/{key}", value)),
            lambda key, name=name: ray.get(rendezvous.get.remote(f"{name}/{key}")),
            timeout_s=_PATIENCE_S,
        )
        policy.learner.join_peers(connect)
