"""Replay buffers as Ray actors, and the stage that draws from them."""

import contextlib
import functools
import math
import threading
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollflow.batches import Batch, MultiAgentReplayBuffer
from rollflow.batches.replay.shards import Call, paged_state, restore_shards
from rollflow.core.errors import ConfigError
from rollflow.core.ray_runtime import import_ray, start_ray
from rollflow.dataflow.metrics import current_metrics
from rollflow.dataflow.stage import Stage
from rollflow.dataflow.waiting import ActorCall, ActorWait, NotReady
from rollflow.workers.calls import finished_refs

REPLAY_SHARD = "replay_shard"

_WAITING = "waiting"
# With these, Ray runs each caller's calls one at a time, in the order in which they were sent.
_IN_ORDER = {
    "max_concurrency": 1,
    "allow_out_of_order_execution": False,
    "max_task_retries": 0,
    "concurrency_groups": {_WAITING: 1},
}


class ReplayActor:
    """`ReplayActor.remote(...)` starts a `MultiAgentReplayBuffer` in a process of its own."""

    @classmethod
    def options(cls, **options: Any) -> Any:
        """Returns the Ray actor class with these `options`. By default it reserves no CPU."""
        ray = import_ray("ReplayActor")
        for name, needed in _IN_ORDER.items():
            if options.get(name, needed) != needed:
                raise ConfigError(
                    f"A replay actor runs its calls in the order in which they were sent, so it "
                    f"cannot have {name}={options[name]!r}."
                )
        start_ray()
        return ray.remote(**{"num_cpus": 0, **_IN_ORDER, **options})(ReplayShard)

    @classmethod
    def remote(cls, *arguments: Any, **settings: Any) -> Any:
        """Starts an actor with `MultiAgentReplayBuffer`'s arguments, and returns its handle."""
        MultiAgentReplayBuffer(*arguments, **settings)  # A wrong setting raises here, as itself.
        return cls.options().remote(*arguments, **settings)


class ReplayShard(MultiAgentReplayBuffer):
    """The buffer in a replay actor. No method may be `async`, or Ray would reorder the calls."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._has_enough = threading.Event()

    def add_batch(self, batch: Batch) -> None:
        super().add_batch(batch)
        if self.is_ready():
            self._has_enough.set()

    def clear(self, *arguments: Any) -> None:
        self._has_enough.clear()
        super().clear(*arguments)

    def add_page(self, *arguments: Any) -> None:
        super().add_page(*arguments)
        if self.is_ready():
            self._has_enough.set()

    def wait_until_ready(self) -> None:
        """Blocks until it can replay. Call it in the concurrency group `waiting`."""
        self._has_enough.wait()


def result_from_shard(ref: Any) -> Any:
    """Returns `ray.get(ref)`, with advice added to the error if the actor has died."""
    import ray

    try:
        return ray.get(ref)
    except ray.exceptions.RayActorError as error:
        error.add_note("A replay actor has died, and its rows with it. Restore a checkpoint.")
        raise


class UnawaitedCalls:
    """Calls to replay actors whose results nobody needs. Their errors are still raised."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._calls: list[ActorCall] = []

    def add(self, ref: Any) -> None:
        self._calls.append(ActorCall(ref))

    def wait_for_room(self) -> NotReady | None:
        """Returns a `NotReady` if `most` calls are unfinished."""
        if done := finished_refs([call.ref for call in self._calls]):
            self._calls = [call for call in self._calls if call.ref not in done]
            result_from_shard(done)
        if len(self._calls) < self._most:
            return None
        return NotReady(ActorWait("its replay actors to catch up", self._calls, math.inf))

    def finish(self) -> None:
        """Waits for them all. An actor's death is left for the next call to report."""
        calls, self._calls = self._calls, []
        for call in calls:
            import ray

            with contextlib.suppress(ray.exceptions.RayActorError):
                ray.get(call.ref)


class ShardedReplay(Stage):
    """The source stage that draws from replay actors, with `num_async` draws in flight on each.

    An actor that has too few rows is asked only to report when it has enough.
    """

    has_state = True

    def __init__(self, actors: Sequence[Any], num_async: int) -> None:
        super().__init__("Replay")
        self._actors = actors
        self._num_async = num_async
        self._num_dead = 0
        self._draws: dict[ActorCall, int] = {}
        self._waits: dict[ActorCall, int] = {}

    def _ask(self) -> None:
        in_flight = Counter(self._draws.values())
        for depth in range(self._num_async):
            for shard, actor in enumerate(self._actors):
                if in_flight[shard] <= depth and shard not in self._waits.values():
                    self._draws[ActorCall(actor.replay.remote())] = shard

    def _wait_for(self, shard: int) -> None:
        if shard not in self._waits.values():
            method = self._actors[shard].wait_until_ready.options(concurrency_group=_WAITING)
            self._waits[ActorCall(method.remote())] = shard

    def produce(self) -> Any:
        import ray

        batch = None
        while batch is None:
            self._ask()
            calls = {call.ref: call for call in (*self._waits, *self._draws)}
            if not (done := ray.wait(list(calls), timeout=0)[0]):
                awaited = list(calls.values())
                return NotReady(ActorWait("a batch from its replay actors", awaited, math.inf))
            is_draw = (call := calls[done[0]]) in self._draws
            shard = (self._draws if is_draw else self._waits).pop(call)
            batch = result_from_shard(call.ref)
            if is_draw and batch is None:
                self._wait_for(shard)
        self._ask()
        for rows in batch.policy_batches.values():
            rows[REPLAY_SHARD] = np.full(rows.count, shard)
        current_metrics().current_actor = self._actors[shard]
        return batch

    def _calls(self) -> list[Call]:
        return [functools.partial(_call_shard, actor) for actor in self._actors]

    def get_state(self) -> list[Any]:
        """Returns each shard's state. A dead one is left out, so that the rest can be saved."""
        import ray

        states = []
        for call in self._calls():
            with contextlib.suppress(ray.exceptions.RayActorError):
                states.append(paged_state(call))
        self._num_dead = len(self._actors) - len(states)
        return states

    def unsaved(self) -> list[str]:
        return ["A replay actor has died, and its rows with it."] if self._num_dead else []

    def set_state(self, state: Any) -> None:
        self._draws.clear()
        self._waits.clear()
        restore_shards(state if isinstance(state, list) else [state], self._calls())


def _call_shard(actor: Any, method: str, *arguments: Any) -> Any:
    return result_from_shard(getattr(actor, method).remote(*arguments))
