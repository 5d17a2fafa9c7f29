"""Starting a Ray that stays on this machine, and telling actors from plain objects."""

import atexit
import contextlib
import importlib
import logging
import os
import shutil
import signal
import site
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollflow.core.errors import ConfigError
from rollflow.core.ray_compat import ensure_auth_token, loopback_only, same_interpreter

ENDING_SIGNALS = [
    getattr(signal, n) for n in ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU") if hasattr(signal, n)
]
"""What a closed terminal or a scheduler sends a job, besides SIGINT and SIGTERM."""

_start_lock = threading.Lock()
_own_cluster: str | None = None


def import_ray(needed_for: str, part: str = "ray.actor") -> Any:
    """Imports `part` and returns `ray`, or raises a `ConfigError` that says how to install it."""
    try:
        importlib.import_module(part)  # Any folder called `ray` would satisfy `import ray`.
    except ImportError as error:
        raise ConfigError(
            f"{needed_for} needs Ray, which cannot be imported ({error}). "
            "Install it: pip install 'ray[tune]'"
        ) from error
    return sys.modules["ray"]


def is_actor(candidate: Any) -> bool:
    """Whether it is a Ray actor handle. It never imports Ray."""
    module = sys.modules.get("ray.actor")
    return module is not None and isinstance(candidate, module.ActorHandle)


def ray_is_running() -> bool:
    """Whether this process is connected to Ray. It never imports Ray."""
    return "ray.actor" in sys.modules and sys.modules["ray"].is_initialized()


def was_restarted() -> bool:
    """Whether this process is an actor that Ray has restarted."""
    context = sys.modules["ray"].get_runtime_context() if ray_is_running() else None
    if context is None or context.worker.mode != sys.modules["ray"].WORKER_MODE:
        return False
    with warnings.catch_warnings(action="ignore"):  # It uses a property that Ray has deprecated.
        return context.get_actor_id() is not None and context.was_current_actor_reconstructed


def ray_is_ours() -> bool:
    """Whether the running Ray is the one that `start_ray` started in this process."""
    return ray_is_running() and _own_cluster == node_id()


def start_ray(**options: Any) -> None:
    """Starts a Ray that listens on loopback only and contacts no other host.

    A Ray that is already running is left alone, and `RAY_ADDRESS` is honoured. `options` go to
    `ray.init`. Trainers and `tune.run` call it when they need Ray.
    """
    global _own_cluster
    ray = import_ray("Starting actors")
    with _start_lock:
        if ray.is_initialized():
            return
        if os.environ.get("RAY_ADDRESS", "local") != "local":
            ray.init(**options)
            return
        runtime_env = dict(options.pop("runtime_env", None) or {})
        runtime_env["env_vars"] = {**_home_at(Path.home()), **runtime_env.get("env_vars", {})}
        options = {"include_dashboard": False, "logging_level": logging.WARNING, **options}
        with _daemons_kept_local(), _sigterm_handler_kept(), _ending_signals_blocked():
            ray.init(address="local", runtime_env=runtime_env, **options)
        _own_cluster = node_id()


def stop_ray() -> None:
    """Shuts Ray down if `start_ray` started it. That also happens when the process exits."""
    if ray_is_ours():
        sys.modules["ray"].shutdown()


def node_id() -> str:
    """The id of the Ray node that this process runs on."""
    return sys.modules["ray"].get_runtime_context().get_node_id()


@contextlib.contextmanager
def _daemons_kept_local() -> Iterator[None]:
    """Keeps the daemons that start within the block on loopback, and stops their usage reports."""
    settings = {
        **_token_settings(),
        **_home_at(_scratch_home()),
        "PYTHONUSERBASE": site.getuserbase(),
        # Despite its name, this decides on Linux too whether Ray binds to a routable address.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        # No such scheme exists, so the notice that reports are off is never sent either.
        "RAY_USAGE_STATS_REPORT_URL": "off://",
    }
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        with loopback_only(), same_interpreter():
            yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _home_at(folder: Path) -> dict[str, str]:
    """Returns the variables that make `~` mean `folder`. Windows reads the second."""
    return dict.fromkeys(("HOME", "USERPROFILE"), str(folder))


def _scratch_home() -> Path:
    """A home whose bootstrap file stops Ray from asking cloud metadata hosts where it runs."""
    home = Path(tempfile.mkdtemp(prefix="rollflow-ray-home-"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return home


def _token_settings() -> dict[str, str]:
    """Points Ray at the user's token, which the daemons would not find in their own home."""
    ensure_auth_token()
    token = Path.home() / ".ray" / "auth_token"
    chosen_by_user = {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys()
    return {"RAY_AUTH_TOKEN_PATH": str(token)} if token.exists() and not chosen_by_user else {}


@contextlib.contextmanager
def _sigterm_handler_kept() -> Iterator[None]:
    """Restores the SIGTERM handler that `ray.init` replaces."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextlib.contextmanager
def _ending_signals_blocked() -> Iterator[None]:
    """Shields new daemons from signals sent to the process group, so that the driver can save."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ENDING_SIGNALS) if ENDING_SIGNALS else ()
    try:
        yield
    finally:
        if ENDING_SIGNALS:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
