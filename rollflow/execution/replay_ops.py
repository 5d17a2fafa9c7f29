"""Operators that store experience and replay it."""

import random
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollflow.batches import Batch, MultiAgentReplayBuffer, SampleBatch, per_policy
from rollflow.batches.replay.buffer import BATCH_INDEXES
from rollflow.batches.replay.shards import paged_state, restore_shards
from rollflow.batches.sample_batch import from_rllib
from rollflow.core.errors import ConfigError, check_count, describe
from rollflow.core.notices import warn_once
from rollflow.core.ray_runtime import is_actor
from rollflow.dataflow import LocalIterator, NotReady
from rollflow.dataflow.links import link_of
from rollflow.dataflow.stage import Stage
from rollflow.dataflow.waiting import Wait
from rollflow.execution.replay_actors import ReplayLink
from rollflow.execution.sharded_replay import (
    REPLAY_RESTARTS,
    REPLAY_SHARD,
    ShardedReplay,
    UnawaitedCalls,
    wait_for_actors,
)
from rollflow.learning.statistics import TD_ERROR

_CALLS_PER_ACTOR = 8
_STEPS_PER_TURN = 512
_PATIENCE = 5000


def _checked_actors(name: str, local_buffer: Any, actors: Sequence[Any] | None) -> list[Any]:
    if (local_buffer is None) == (not actors):
        raise ConfigError(f"{name} needs either local_buffer or actors, and not both.")
    if actors and not (isinstance(actors, list | tuple) and all(map(is_actor, actors))):
        raise TypeError(f"{name} wants a list of ReplayActor.remote(...), not {describe(actors)}.")
    return list(actors or ())


def _state_of(buffer: Any) -> Any:
    is_stock = type(buffer).get_state is MultiAgentReplayBuffer.get_state
    return paged_state(buffer.call) if is_stock else buffer.get_state()


class _WritesToBuffer:
    """The base of operators that write to `local_buffer`, or else to replay `actors`."""

    def __init__(self, *, local_buffer: Any = None, actors: Sequence[Any] | None = None) -> None:
        self.actors = _checked_actors(type(self).__name__, local_buffer, actors)
        self.local_buffer = local_buffer
        self._calls = UnawaitedCalls(_CALLS_PER_ACTOR * len(self.actors))


class StoreToReplayBuffer(_WritesToBuffer):
    """Stores each batch in `local_buffer` or one of `actors`, and passes it on.

    Actors take turns. While they lag behind, or are all down, the branch waits.
    """

    def __init__(self, *, local_buffer: Any = None, actors: Sequence[Any] | None = None) -> None:
        super().__init__(local_buffer=local_buffer, actors=actors)
        self._sent: Counter[int | None] = Counter()
        self._steps_without_rows = 0

    def __call__(self, batch: Batch) -> Any:
        if self.actors and (waiting := self._calls.wait_for_room()):
            return waiting
        up = [actor for actor in self.actors if link_of(actor).is_up()]
        if self.actors and not up:
            links = [link_of(actor) for actor in self.actors]
            return NotReady(wait_for_actors("the restart of a replay actor", links, ()))
        rows = next((rows for rows in per_policy(batch).values() if rows.count), None)
        if rows is None:
            self._warn_if_no_rows_come(batch.count)
        else:
            self._steps_without_rows = 0
        if self.local_buffer is not None:
            self.local_buffer.add_batch(batch)
        elif rows is not None:
            actor = up[self._turn_of(rows, batch.count) % len(up)]
            self._calls.make(actor, "add_batch", batch)
            if isinstance(link := link_of(actor), ReplayLink):
                link.count_rows(batch)
        return batch

    def _warn_if_no_rows_come(self, steps: int) -> None:
        self._steps_without_rows += steps
        if self._steps_without_rows > _PATIENCE:
            warn_once(
                f"{_PATIENCE:,} steps have brought no row to store, so nothing can be replayed. "
                "See that 'policy_mapping_fn' gives agents to the policies that are trained."
            )

    def _turn_of(self, rows: SampleBatch, steps: int) -> int:
        """Says whose turn it is. A worker keeps one actor, as n-step returns cannot span shards."""
        indexes = rows.get(SampleBatch.WORKER_INDEX)
        worker = None if indexes is None else int(indexes[0])
        turn = (worker or 0) + self._sent[worker] // _STEPS_PER_TURN
        self._sent[worker] += _STEPS_PER_TURN if worker is None else min(steps, _STEPS_PER_TURN)
        return turn

    def get_state(self) -> dict[str, Any]:
        """Returns the local buffer's state, unless a `Replay` stage saves that."""
        self._calls.finish()
        is_saved = getattr(self.local_buffer, "is_saved", True)
        return {} if is_saved else {"buffer": _state_of(self.local_buffer)}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restores what `get_state` returned."""
        self._calls.finish()
        if "buffer" in state and self.local_buffer is not None:
            self.local_buffer.set_state(state["buffer"])


def Replay(
    *,
    local_buffer: MultiAgentReplayBuffer | None = None,
    actors: Sequence[Any] | None = None,
    num_async: int = 4,
) -> LocalIterator[Batch]:
    """Returns a stream of batches drawn from `local_buffer` or `actors`, once they have enough.

    It keeps the buffer in checkpoints. Each actor has `num_async` requests in flight.
    """
    if shards := _checked_actors("Replay", local_buffer, actors):
        return LocalIterator(ShardedReplay(shards, check_count("num_async", num_async)))
    return LocalIterator(_LocalReplay(local_buffer))


class _LocalReplay(Stage):
    def __init__(self, buffer: Any) -> None:
        super().__init__("Replay")
        self._buffer = buffer
        self.has_state = buffer.is_saved = hasattr(buffer, "get_state")

    def produce(self) -> Any:
        if (batch := self._buffer.replay()) is not None:
            return batch
        is_ready = getattr(self._buffer, "is_ready", lambda: False)
        return NotReady(Wait("the first 'learning_starts' rows of its buffer", is_ready))

    def get_state(self) -> Any:
        return _state_of(self._buffer)

    def set_state(self, state: Any) -> None:
        if isinstance(state, list) and isinstance(self._buffer, MultiAgentReplayBuffer):
            restore_shards(state, [self._buffer.call])
        else:
            self._buffer.set_state(state)

    def unsaved(self) -> list[str]:
        if self.has_state:
            return []
        return [f"The buffer of {self} has no get_state. It starts empty."]


class UpdatePriorities(_WritesToBuffer):
    """Makes each row's `td_error` its priority in the buffer, and passes `(batch, info)` on."""

    resumable = True

    def __call__(self, item: tuple[Batch, Mapping[str, Any]]) -> Any:
        if not (isinstance(item, tuple) and len(item) == 2):
            raise TypeError(f"UpdatePriorities wants (batch, info), not {describe(item)}.")
        if self.actors and (waiting := self._calls.wait_for_room()):
            return waiting
        batch, info = item
        for name, rows in per_policy(batch).items():
            if name not in info:
                continue
            if (errors := info[name].get(TD_ERROR)) is None:
                raise ConfigError(
                    f"The policy {name!r} gives no 'td_error', so there are no priorities. "
                    "Add that to its statistics, or set 'prioritized_replay' to false."
                )
            if self.local_buffer is not None:
                self.local_buffer.update_priorities({name: (rows[BATCH_INDEXES], errors)})
                continue
            for shard in np.unique(rows[REPLAY_SHARD]):
                # Rows that were drawn before a restart are gone, and others have their indexes.
                restarts = link_of(actor := self.actors[shard]).restart_count
                own = (rows[REPLAY_SHARD] == shard) & (rows.get(REPLAY_RESTARTS, 0) == restarts)
                if own.any():
                    update = {name: (rows[BATCH_INDEXES][own], errors[own])}
                    self._calls.make(actor, "update_priorities", update)
        return item


class SimpleReplayBuffer:
    """Keeps copies of the latest `num_slots` batches, and gives one of them at random."""

    def __init__(self, num_slots: int, seed: int | None = None) -> None:
        self._batches: deque[Batch] = deque(maxlen=check_count("num_slots", num_slots, least=0))
        self._rng = np.random.default_rng(random.getrandbits(64) if seed is None else seed)
        self.is_saved = False

    def __len__(self) -> int:
        return len(self._batches)

    def add_batch(self, batch: Batch) -> None:
        """Stores a copy of a batch, in place of the oldest if there is no room."""
        batch = from_rllib(batch)
        if self._batches.maxlen:
            self._batches.append(batch.copy())

    def is_ready(self) -> bool:
        """Returns whether it has a batch to replay."""
        return bool(self._batches)

    def replay(self) -> Batch | None:
        """Returns one stored batch at random, or None if there is none."""
        if not self._batches:
            return None
        return self._batches[self._rng.integers(len(self._batches))].copy(shallow=True)

    def get_state(self) -> dict[str, Any]:
        """Returns the batches and the random generator."""
        return {"batches": list(self._batches), "generator": self._rng.bit_generator.state}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restores what `get_state` returned."""
        self._batches = deque(state["batches"], self._batches.maxlen)
        self._rng.bit_generator.state = state["generator"]


class MixInReplay:
    """For `combine`: gives each batch, and then on average `replay_proportion` earlier ones.

    Those are drawn from the latest `num_slots`.
    """

    def __init__(self, num_slots: int, replay_proportion: float) -> None:
        if not (isinstance(replay_proportion, int | float) and 0 <= replay_proportion < np.inf):
            raise ConfigError(f"replay_proportion must be 0 or more, not {replay_proportion!r}.")
        if replay_proportion and not num_slots:
            raise ConfigError("With a replay_proportion above 0, num_slots must be at least 1.")
        self.replay_buffer = SimpleReplayBuffer(num_slots)
        self.replay_proportion = replay_proportion
        self._owed = 0.0

    def __call__(self, batch: Batch) -> list[Any]:
        self.replay_buffer.add_batch(batch)
        due, self._owed = divmod(round(self._owed + self.replay_proportion, 12), 1)
        return [batch, *(self.replay_buffer.replay() for _ in range(int(due)))]

    def get_state(self) -> dict[str, Any]:
        """Returns the buffer, and the fraction of a batch that is still to be replayed."""
        return {"buffer": self.replay_buffer.get_state(), "owed": self._owed}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restores what `get_state` returned."""
        self.replay_buffer.set_state(state["buffer"])
        self._owed = state["owed"]
