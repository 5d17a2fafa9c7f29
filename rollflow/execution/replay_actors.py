"""Replay buffers as Ray actors, and the stage that draws from them."""

import asyncio
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollflow.batches import Batch, MultiAgentBatch, MultiAgentReplayBuffer
from rollflow.core.ray_runtime import start_ray
from rollflow.dataflow.metrics import current_metrics
from rollflow.dataflow.stage import Stage
from rollflow.dataflow.waiting import ActorCall, ActorWait, NotReady

REPLAY_SHARD = "replay_shard"


class ReplayActor:
    """`ReplayActor.remote(...)` starts a `MultiAgentReplayBuffer` in a process of its own."""

    @classmethod
    def options(cls, **options: Any) -> Any:
        """The Ray actor class. It reserves no CPU, unless `options` say so."""
        import ray

        start_ray()
        return ray.remote(**{"num_cpus": 0, **options})(ReplayShard)

    @classmethod
    def remote(cls, *arguments: Any, **settings: Any) -> Any:
        MultiAgentReplayBuffer(*arguments, **settings)  # A wrong setting raises here, as itself.
        return cls.options().remote(*arguments, **settings)


class ReplayShard(MultiAgentReplayBuffer):
    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._changed = asyncio.Event()

    def add_batch(self, batch: Batch) -> None:
        super().add_batch(batch)
        self._changed.set()

    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state(state)
        self._changed.set()

    async def replay_when_ready(self) -> MultiAgentBatch:
        """Other calls are served while it waits for the first rows, so nobody has to poll."""
        while (batch := self.replay()) is None:
            self._changed.clear()
            await self._changed.wait()
        return batch


def result_from_shard(ref: Any) -> Any:
    import ray

    try:
        return ray.get(ref)
    except ray.exceptions.RayActorError as error:
        error.add_note("A replay actor has died, and its rows with it. Restore a checkpoint.")
        raise


class Deliveries:
    """Calls whose results nobody needs. Their errors still surface, and only so many pile up."""

    def __init__(self, most: int) -> None:
        self._most = most
        self.calls: list[ActorCall] = []

    def wait_for_room(self) -> NotReady | None:
        import ray

        if refs := [call.ref for call in self.calls]:
            done = ray.wait(refs, num_returns=len(refs), timeout=0)[0]
            self.calls = [call for call in self.calls if call.ref not in done]
            result_from_shard(done)
        if len(self.calls) < self._most:
            return None
        return NotReady(ActorWait("its replay actors to catch up", self.calls, math.inf))

    def finish(self) -> None:
        calls, self.calls = self.calls, []
        if calls:
            result_from_shard([call.ref for call in calls])


class ShardedReplay(Stage):
    """Asks an actor for its next batch as soon as the last has come, to have it ready in time."""

    has_state = True

    def __init__(self, actors: Sequence[Any], num_async: int) -> None:
        super().__init__("Replay")
        self._actors = actors
        self._num_async = num_async
        self._asked: list[tuple[int, ActorCall]] = []

    def _ask(self) -> None:
        in_flight = Counter(shard for shard, _ in self._asked)
        for depth in range(self._num_async):
            for shard, actor in enumerate(self._actors):
                if in_flight[shard] <= depth:
                    self._asked.append((shard, ActorCall(actor.replay_when_ready.remote())))

    def produce(self) -> Any:
        import ray

        self._ask()
        calls = [call for _, call in self._asked]
        if not (done := ray.wait([call.ref for call in calls], timeout=0)[0]):
            return NotReady(ActorWait("a batch from its replay actors", calls, math.inf))
        shard, _ = self._asked.pop([call.ref for call in calls].index(done[0]))
        batch = result_from_shard(done[0])
        self._ask()
        for rows in batch.policy_batches.values():
            rows[REPLAY_SHARD] = np.full(rows.count, shard)
        current_metrics().current_actor = self._actors[shard]
        return batch

    def get_state(self) -> list[Any]:
        return result_from_shard([actor.get_state.remote() for actor in self._actors])

    def set_state(self, state: Any) -> list[str]:
        saved = state if isinstance(state, list) else [state]
        pairs = zip(self._actors, saved, strict=False)
        result_from_shard([actor.set_state.remote(shard) for actor, shard in pairs])
        self._asked.clear()
        return notices_for_shards(len(saved), len(self._actors))


def notices_for_shards(saved: int, now: int) -> list[str]:
    what = (
        "The others' rows are left out"
        if saved > now
        else "The others start empty, and a shard keeps only the newest rows that fit its share"
    )
    return [f"The checkpoint has {saved} replay shards, and this run {now}. {what}."] * (
        saved != now
    )
