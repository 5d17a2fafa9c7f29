"""The only module that uses Ray's private names.

Each is looked up when it is first needed. Where a version of Ray lacks one, a public route is taken
with one notice, or the call is refused.
"""

import contextlib
import enum
import functools
import importlib
import inspect
import json
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rollflow.core.errors import ConfigError
from rollflow.core.notices import warn_once

_TESTED = "Rollflow is tested with Ray 2.61."
_TRAINABLE_FIELDS = (
    "_iteration",
    "_time_total",
    "_timesteps_total",
    "_episodes_total",
    "_iterations_since_restore",
    "_time_since_restore",
    "_last_result",
)


def function_caller(actor: Any) -> Any:
    """Returns the actor's method whose `remote(fn, *args)` runs `fn(instance, *args)` there."""
    if (method := getattr(actor, "__ray_call__", None)) is not None:
        return method
    if not hasattr(actor, "apply"):
        raise ConfigError(
            f"This Ray has no __ray_call__, so {actor} needs a method apply(fn, *args) that "
            f"returns fn(self, *args). {_TESTED}"
        )
    warn_once(f"This Ray has no __ray_call__, so actors are called through apply. {_TESTED}")
    return actor.apply


def before_each_call(actor: Any, hook: Callable[[str], None]) -> bool:
    """Has `hook(method name)` run before each call through this handle, if this Ray allows it."""
    if (submit := getattr(type(actor), "_actor_method_call", None)) is None:
        warn_once(f"This Ray hides an actor's calls, so weights take one of their own. {_TESTED}")
        return False
    handle = weakref.ref(actor)  # A cycle would keep the actor alive until it is collected.

    def submit_after_hook(method_name: str, *arguments: Any, **options: Any) -> Any:
        hook(method_name)
        return submit(handle(), method_name, *arguments, **options)

    actor._actor_method_call = submit_after_hook
    return True


def find_in_tunes_registry(name: str) -> Callable[..., Any] | None:
    """Returns what `tune.register_env` was given for `name`, or None. It never imports Tune."""
    if (module := sys.modules.get("ray.tune.registry")) is None:
        return None
    try:
        contains, get = module._global_registry.contains, module._global_registry.get
        key = module.ENV_CREATOR, name
    except AttributeError:
        warn_once(
            "This Ray's registry cannot be read, so a registered name is known only in the "
            f"process that registered it. Give a trial the class or function itself. {_TESTED}"
        )
        return None
    return get(*key) if contains(*key) else None


class Autoscaler(enum.Enum):
    """What a cluster's autoscaler is doing."""

    ABSENT = enum.auto()
    IDLE = enum.auto()
    ADDING = enum.auto()
    """It is starting nodes, or trying to."""
    UNKNOWN = enum.auto()


def autoscaler_state() -> Autoscaler:
    """Reads what `ray status` shows. A cluster that has reported nothing yet counts as idle."""
    try:
        from ray._private.worker import global_worker
        from ray.autoscaler.v2.utils import is_autoscaler_v2

        client = global_worker.gcs_client  # type: ignore[attr-defined]
        is_v2 = is_autoscaler_v2(fetch_from_server=True, gcs_client=client)
        has_one, is_adding = _autoscaler_v2(client) if is_v2 else _autoscaler_v1(client)
    except (ImportError, AttributeError, KeyError, TypeError):
        warn_once(f"This Ray's autoscaler cannot be read, so no request is refused. {_TESTED}")
        return Autoscaler.UNKNOWN
    return Autoscaler.ADDING if is_adding else Autoscaler.IDLE if has_one else Autoscaler.ABSENT


def _autoscaler_v1(client: Any) -> tuple[bool, bool]:
    status = json.loads(client.internal_kv_get(b"__autoscaling_status", None) or "{}")
    if (report := status.get("autoscaler_report")) is None:
        return True, False
    # Where nothing is managed, each node is a type of its own.
    types = report["node_type_mapping"]
    has_one = not types or any(name != f"node_{node}" for node, name in types.items())
    offers = report["node_availability_summary"]["node_availabilities"].values()
    is_sold_out = not all(offer["is_available"] for offer in offers)
    return has_one, bool(report["pending_nodes"] or report["pending_launches"] or is_sold_out)


def _autoscaler_v2(client: Any) -> tuple[bool, bool]:
    messages = importlib.import_module("ray.core.generated.autoscaler_pb2")
    status = messages.GetClusterStatusReply.FromString(client.get_cluster_status())
    state, nodes = status.autoscaling_state, status.cluster_resource_state.node_states
    is_adding = state.pending_instance_requests or state.pending_instances
    # It names a request that none of its types of node could fit, and retries a failed launch.
    is_retrying = state.failed_instance_requests and not state.infeasible_gang_resource_requests
    return any(node.instance_id for node in nodes), bool(is_adding or is_retrying)


def start_tunes_ray_with(start: Callable[[], None]) -> None:
    """Has Tune call `start` where it would start or join a Ray by Ray's own defaults."""
    tune = importlib.import_module("ray.tune.tune")
    if (initialize := getattr(tune, "_ray_auto_init", None)) is None:
        warn_once(f"This Tune starts Ray with its defaults. Call start_ray first. {_TESTED}")
        return

    @functools.wraps(initialize)
    def initialize_on_loopback(*arguments: Any, **options: Any) -> None:
        if os.environ.get("TUNE_DISABLE_AUTO_INIT") != "1":
            start()
        initialize(*arguments, **options)

    tune._ray_auto_init = initialize_on_loopback  # type: ignore[attr-defined]


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """Makes a Ray that is started within the block bind to loopback. Refuses if it cannot."""
    constants = _module_for_starting("ray._private.ray_constants", "ENABLE_RAY_CLUSTER")
    # Ray read this from the environment when it was imported, which may have been long ago.
    before, constants.ENABLE_RAY_CLUSTER = constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        constants.ENABLE_RAY_CLUSTER = before


@contextlib.contextmanager
def same_interpreter() -> Iterator[None]:
    """Has a Ray that starts within the block run its workers in this Python, even under `uv run`.

    Otherwise Ray would copy the current folder, and have uv install its dependencies again.
    """
    constants, name = sys.modules["ray._private.ray_constants"], "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
    before = getattr(constants, name, False)
    setattr(constants, name, before and name in os.environ)
    try:
        yield
    finally:
        setattr(constants, name, before)


def ensure_auth_token() -> None:
    """Has Ray write the user's token, if authentication is on. Refuses if it cannot."""
    module = "ray._private.authentication.authentication_token_setup"
    _module_for_starting(module, "ensure_token_if_auth_enabled").ensure_token_if_auth_enabled()


def _module_for_starting(path: str, needed: str) -> Any:
    with contextlib.suppress(ImportError):
        if hasattr(module := importlib.import_module(path), needed):
            return module
    raise ConfigError(
        f"This Ray has no {path}.{needed}, so it cannot be started on loopback only. {_TESTED} "
        "Install that, or call ray.init yourself first."
    )


@functools.cache
def check_trainable_fields(trainable: type) -> None:
    """Raises `ConfigError` unless Tune's class uses the fields that `TrainableFields` writes."""
    methods = filter(inspect.isfunction, vars(trainable).values())
    used = {name for method in methods for name in inspect.unwrap(method).__code__.co_names}
    if missing := [name for name in _TRAINABLE_FIELDS if name not in used]:
        raise ConfigError(
            f"This Ray's Trainable has no {', '.join(missing)}, so a trial could not be resumed "
            f"correctly. {_TESTED} Install that, or train outside Tune."
        )


class TrainableFields:
    """A mixin that keeps a trainer's counters in the private fields of Tune's `Trainable`.

    Tune has no public way to set them, and a trainer has to: after a restore, and outside a trial.
    """

    _last_result: Any

    @property
    def iteration(self) -> int:
        """The number of results so far, including those before a restore."""
        return self._iteration

    def _init_outside_tune(self) -> None:
        """Replaces `Trainable.__init__`, which makes a folder and looks up the host's address."""
        self._trial_info = self._logdir = None
        self._local_ip = "127.0.0.1"
        self._reset_counters()

    def _reset_counters(self) -> None:
        self._set_counters({"iteration": 0, "seconds": 0.0})
        self._mark_restored()

    def _mark_restored(self) -> None:
        self._iterations_since_restore = self._timesteps_since_restore = 0
        self._time_since_restore = 0.0
        self._last_result = None  # Tune would file the next checkpoint under its scores.

    def _get_counters(self) -> dict[str, Any]:
        totals = [self._timesteps_total, self._episodes_total]
        return {"iteration": self._iteration, "seconds": self._time_total, "totals": totals}

    def _set_counters(self, counters: Mapping[str, Any]) -> None:
        self._iteration: int = counters["iteration"]
        self._time_total: float = counters["seconds"]
        self._timesteps_total, self._episodes_total = counters.get("totals", (None, None))

    def _count_iteration(self, seconds: float) -> dict[str, Any]:
        """Counts an iteration outside a trial, and returns its result's timing keys."""
        self._iteration += 1
        self._iterations_since_restore += 1
        self._time_total += seconds
        self._time_since_restore += seconds
        return {"time_this_iter_s": seconds, "time_total_s": self._time_total}

    def _record_result(self, result: dict[str, Any]) -> None:
        self._last_result = result
        self._timesteps_total = result.get("timesteps_total")
        self._episodes_total = result.get("episodes_total")


def find_input_in_tunes_registry(name: str) -> Any:
    """Returns what `ray.tune.registry.register_input` was given under this name, or None."""
    from ray.tune.registry import registry_contains_input, registry_get_input

    return registry_get_input(name) if registry_contains_input(name) else None


def checkpoints_with_metric(analysis: Any, trial: Any, metric: str | None) -> list[Any]:
    """Returns each of a trial's checkpoints, with the value that `metric` had there."""
    return analysis._get_trial_checkpoints_with_metric(trial, metric)
