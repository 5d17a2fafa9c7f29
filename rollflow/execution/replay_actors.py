"""Replay buffers as Ray actors."""

import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from rollflow.batches import Batch, MultiAgentBatch, MultiAgentReplayBuffer, per_policy
from rollflow.core.errors import ConfigError
from rollflow.core.ray_runtime import import_ray, node_id, start_ray, was_restarted
from rollflow.core.settings import Config
from rollflow.dataflow.links import ActorRestarted, register_link
from rollflow.workers.actors import ActorStarter, near
from rollflow.workers.health import RestartingLink

WAITING_GROUP = "waiting"
# With these, Ray runs each caller's calls one at a time, in the order in which they were sent.
_IN_ORDER = {
    "max_concurrency": 1,
    "allow_out_of_order_execution": False,
    "max_task_retries": 0,
    "concurrency_groups": {WAITING_GROUP: 1},
}
_CHOOSE_A_NODE = {
    "num_cpus",
    "num_gpus",
    "memory",
    "resources",
    "label_selector",
    "placement_group",
}


class ReplayActor:
    """`ReplayActor.remote(...)` starts a `MultiAgentReplayBuffer` in a process of its own."""

    shard_class: Any = None

    @classmethod
    def options(cls, **options: Any) -> Any:
        """Returns the Ray actor class with these `options`.

        By default it reserves no CPU, and lives on this node, where its draws are learned from.
        """
        ray = import_ray("ReplayActor")
        for name, needed in _IN_ORDER.items():
            if options.get(name, needed) != needed:
                raise ConfigError(
                    f"A replay actor runs its calls in the order in which they were sent, so it "
                    f"cannot have {name}={options[name]!r}."
                )
        start_ray()
        place = {"num_cpus": 0} if options.keys() & _CHOOSE_A_NODE else near(node_id())
        return ray.remote(**{**place, **_IN_ORDER, **options})(cls.shard_class or ReplayShard)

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


class RestartingShard(ReplayShard):
    """A shard that refuses calls after a restart until the driver has learned of the loss."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._awaits_reinitialization = was_restarted()

    def reinitialize(self) -> None:
        """Starts again, empty."""
        self.clear({}, self._batches, None)
        self._awaits_reinitialization = False

    def _check_is_initialized(self) -> None:
        if self._awaits_reinitialization:
            raise ActorRestarted

    def add_batch(self, batch: Batch) -> None:
        self._check_is_initialized()
        super().add_batch(batch)

    def replay(self) -> MultiAgentBatch | None:
        self._check_is_initialized()
        return super().replay()

    def update_priorities(self, priorities: Mapping[str, tuple[Any, Any]]) -> None:
        self._check_is_initialized()
        # A batch that was drawn before a restore may be for rows that the checkpoint lacks.
        super().update_priorities({n: one for n, one in priorities.items() if n in self._held})

    def get_outline(self) -> dict[str, Any]:
        self._check_is_initialized()
        return super().get_outline()

    def get_page(self, name: str, start: int, stop: int) -> list[dict[str, Any]]:
        self._check_is_initialized()
        return super().get_page(name, start, stop)


class ReplayLink(RestartingLink):
    """Starts a replay actor on this node, and counts the rows that its failures cost.

    `settings` are the buffer's arguments.
    """

    def __init__(self, number: int, settings: Mapping[str, Any], remote_config: Config) -> None:
        self._capacity = MultiAgentReplayBuffer(**settings).capacity
        import_ray("A replay actor")
        start_ray()
        restarts, options = remote_config["recreate_failed_workers"], near(node_id()) | _IN_ORDER
        self._starter = ActorStarter(RestartingShard, settings, restarts, **options)
        actor = self._starter.start()
        super().__init__(actor, f"Replay actor {number}", remote_config, _reinitialize)
        self._rows: Counter[str] = Counter()
        self._rows_lost = 0
        register_link(actor, self)

    def count_rows(self, batch: Batch) -> None:
        """Records that the actor has been sent this batch."""
        self._rows.update({name: rows.count for name, rows in per_policy(batch).items()})

    def set_rows(self, held: Mapping[str, Sequence[int]]) -> None:
        """Records what the actor holds after a restore: each policy's range of serial numbers."""
        self._rows = Counter({name: stop - start for name, (start, stop, *_) in held.items()})
        self._rows_lost = 0

    def take_rows_lost(self) -> int:
        """Returns the rows that have been lost since the last call."""
        lost, self._rows_lost = self._rows_lost, 0
        return lost

    def _begin_anew(self) -> None:
        self._rows_lost += sum(min(rows, self._capacity) for rows in self._rows.values())
        self._rows.clear()
        super()._begin_anew()


def _reinitialize(actor: Any, restart_count: int) -> None:
    actor.reinitialize.remote()
