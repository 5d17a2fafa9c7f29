"""The only module that uses Ray's private names.

Each is looked up when it is first needed. Where a version of Ray lacks one, a public route is taken
with one notice, or the call is refused.
"""

import contextlib
import functools
import importlib
import inspect
import sys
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
