"""Starting a run's actors: their resources, their places and their arguments."""

import pickle
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from rollflow.core.errors import ConfigError
from rollflow.core.notices import logger
from rollflow.core.ray_runtime import ray_is_ours, ray_is_running, start_ray
from rollflow.dataflow.serialized import LARGEST_INLINE_BYTES, pickled_plainly
from rollflow.workers.cluster import SECONDS_BETWEEN_NOTICES, Bundle, amounts, await_room, fit

RESOURCE_ADVICE = (
    "Lower 'num_workers', 'evaluation_num_workers', 'num_cpus_per_worker' or "
    "'num_gpus_per_worker'. The last two may be fractions, and each worker must fit on one node. "
    "Without GPUs, set '_fake_gpus'."
)
_CLOSING_TIME_S = 5.0


def reserve(count: int, each: Bundle, beside: int = 0) -> dict[str, Any]:
    """Returns Ray's options for `count` workers, once there is room for them and `beside` more.

    It refuses a request that could never be met.
    """
    import ray

    start_ray()
    options: dict[str, Any] = {"num_cpus": each.cpus, "num_gpus": each.gpus}
    what = f"{count + beside} worker{'s' * (count + beside > 1)} with {amounts(each)} each"
    if ray_is_ours():
        # Nobody shares this Ray, so reserving CPUs could only make workers wait for ever.
        if each.cpus >= 2:
            options["runtime_env"] = {"env_vars": {"OMP_NUM_THREADS": str(int(each.cpus))}}
        options["num_cpus"], each = 0, each._replace(cpus=0)
    bundles = [each] * (count + beside)
    if (group := ray.util.get_current_placement_group()) is not None:
        own = ray.get_runtime_context().get_assigned_resources()
        if not fit([*bundles, Bundle(own.get("CPU", 0), own.get("GPU", 0))], group.bundle_specs):
            raise ConfigError(
                f"{what} would wait for ever in a trial that has reserved only "
                f"{group.bundle_specs}. Let the trainer declare them."
            )
    await_room(bundles, what, RESOURCE_ADVICE)
    if group is None and not fit([each] * count, [ray.available_resources()]):
        logger.warning("%s may have to wait for resources that are in use.", what)
    return options


def near(node: str) -> dict[str, Any]:
    """Returns Ray's options for an actor that reserves nothing, and lives on `node` if it can."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=True)}


class ActorStarter:
    """Starts actors of the class `kind` with the same `arguments`, and Ray's `options`.

    Keep it for as long as they may be restarted. Ray keeps only small arguments for a restart, so
    this compresses them, and holds any that are still large in the object store itself.
    """

    def __init__(
        self, kind: type, arguments: Mapping[str, Any], restarts: bool, **options: Any
    ) -> None:
        import ray

        def initialize(actor: Any, held: Any, **own: Any) -> None:
            shared = pickle.loads(zlib.decompress(held)) if type(held) is bytes else ray.get(*held)
            kind.__init__(actor, **{**shared, **own})  # type: ignore[misc]

        members = {"__init__": initialize, "__module__": kind.__module__}
        # Task events serve only Ray's dashboard, and cost the driver a part of every call.
        options |= {"max_restarts": -1 if restarts else 0, "enable_task_events": False}
        self._class: Any = ray.remote(**options)(type(kind.__name__, (kind,), members))
        pickled = pickled_plainly(dict(arguments)) if restarts else None
        self._held: Any = pickled and zlib.compress(pickled, 1)
        if not self._held or len(self._held) > LARGEST_INLINE_BYTES:
            self._held = [ray.put(dict(arguments))]

    def start(self, **own: Any) -> Any:
        """Returns a new actor, which also takes these small arguments."""
        return self._class.remote(self._held, **own)


def await_started(first_calls: Sequence[Any], what: str) -> None:
    """Waits for a call to each new actor, says so if that takes long, and raises their errors."""
    import ray

    pending = list(first_calls)
    while pending:
        done, pending = ray.wait(pending, timeout=SECONDS_BETWEEN_NOTICES)
        ray.get(done)
        if not done:
            logger.warning("%d of the %s have not started yet. Waiting.", len(pending), what)


def stop_actors(actors: Sequence[Any], closing_method: str | None = None) -> None:
    """Ends actors for good, after they have had a few seconds for `closing_method`."""
    if not actors or not ray_is_running():
        return
    import ray

    try:
        if closing_method is not None:
            closing = [getattr(actor, closing_method).remote() for actor in actors]
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSING_TIME_S)
    finally:
        for actor in actors:
            ray.kill(actor)
