"""Whether a cluster has room for some actors, or can grow until it has."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from rollflow.core.errors import ConfigError
from rollflow.core.notices import logger
from rollflow.core.ray_compat import Autoscaler, autoscaler_state
from rollflow.core.ray_runtime import ray_is_ours

# An autoscaler looks every five seconds. One that has added nothing by now has nothing to add.
_AUTOSCALER_PATIENCE_S = 30.0
_SECONDS_BETWEEN_LOOKS = 0.5
SECONDS_BETWEEN_NOTICES = 60.0


class Bundle(NamedTuple):
    """The resources of one actor, which must all be on one node."""

    cpus: float
    gpus: float

    def as_dict(self) -> dict[str, float]:
        return {"CPU": self.cpus, "GPU": self.gpus}


def fit(bundles: Sequence[Bundle], places: Sequence[dict[str, float]]) -> bool:
    """Whether these nodes, or bundles of a placement group, can hold all of `bundles` at once."""
    left = [[place.get("CPU", 0), place.get("GPU", 0)] for place in places]
    left.sort(key=lambda room: room[1])  # A node with GPUs is kept for what needs one.
    for bundle, count in sorted(Counter(bundles).items(), key=lambda x: x[0][::-1], reverse=True):
        for room in left:
            shares = (have / need for have, need in zip(room, bundle, strict=True) if need)
            placed = math.floor(min([count, *shares]) + 1e-6)
            room[:] = (have - placed * need for have, need in zip(room, bundle, strict=True))
            count -= placed
        if count:
            return False
    return True


def nodes() -> list[dict[str, float]]:
    """Returns the resources of each node that is alive."""
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def can_grow() -> bool:
    """Whether an autoscaler may add nodes to this cluster."""
    return not ray_is_ours() and autoscaler_state() is not Autoscaler.ABSENT


def await_room(bundles: Sequence[Bundle], what: str, advice: str) -> None:
    """Returns once the cluster is large enough for `bundles`, and has an autoscaler add nodes.

    If it never will be, this raises a `ConfigError` that names `what` needs them, with `advice`.
    """
    import ray

    if fit(bundles, nodes()):
        return
    if can_grow():
        # An autoscaler adds nodes only for what has been requested.
        request = ray.util.placement_group([b.as_dict() for b in bundles if any(b)])
        try:
            if _await_nodes(bundles, what):
                return
        finally:
            ray.util.remove_placement_group(request)
        advice = f"Its autoscaler adds no node for that. {advice}"
    raise ConfigError(f"{what} would wait for ever on a Ray with {_described(nodes())}. {advice}")


def _await_nodes(bundles: Sequence[Bundle], what: str) -> bool:
    grew_at, said_at, known = time.monotonic(), -math.inf, 0
    while not fit(bundles, present := nodes()):
        now, state = time.monotonic(), autoscaler_state()
        if state in (Autoscaler.ADDING, Autoscaler.UNKNOWN) or len(present) > known:
            grew_at = now
        if state is Autoscaler.ABSENT or now - grew_at > _AUTOSCALER_PATIENCE_S:
            return False
        if now - said_at >= SECONDS_BETWEEN_NOTICES:
            said_at, has = now, _described(present)
            logger.warning("%s must wait for the cluster to add nodes. It has %s.", what, has)
        known = len(present)
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    return True


def _described(present: Sequence[dict[str, float]]) -> str:
    kinds = Counter((node.get("CPU", 0), node.get("GPU", 0)) for node in present)
    return " and ".join(
        f"{count} node{'s' * (count > 1)} of {amounts(Bundle(*kind))}"
        for kind, count in sorted(kinds.items())
    )


def amounts(bundle: Bundle) -> str:
    """Returns a text such as `2 CPUs, 1 GPU`."""
    pairs = [(bundle.cpus, "CPU"), (bundle.gpus, "GPU")][: 2 if bundle.gpus else 1]
    return ", ".join(f"{amount:g} {unit}{'s' * (amount != 1)}" for amount, unit in pairs)
