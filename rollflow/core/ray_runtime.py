"""Starting a Ray that stays on this machine, and telling actors from plain objects."""

import atexit
import contextlib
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

ENDING_SIGNALS = [
    getattr(signal, n) for n in ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU") if hasattr(signal, n)
]
"""What a closed terminal or a scheduler sends a job, besides SIGINT and SIGTERM."""

_start_lock = threading.Lock()
_own_cluster: str | None = None


def is_actor(candidate: Any) -> bool:
    ray = sys.modules.get("ray")
    return ray is not None and isinstance(candidate, ray.actor.ActorHandle)


def ray_is_running() -> bool:
    ray = sys.modules.get("ray")
    return ray is not None and ray.is_initialized()


def was_restarted() -> bool:
    """Whether this process is an actor's second, or later."""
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
    `ray.init`. Call this before `tune.run`, which would otherwise start Ray with its defaults.
    """
    global _own_cluster
    import ray

    with _start_lock:
        if ray.is_initialized():
            return
        if os.environ.get("RAY_ADDRESS", "local") != "local":
            ray.init(**options)
            return
        runtime_env = dict(options.pop("runtime_env", None) or {})
        runtime_env["env_vars"] = {"HOME": str(Path.home()), **runtime_env.get("env_vars", {})}
        options = {"include_dashboard": False, "logging_level": logging.WARNING, **options}
        with _daemons_kept_local(), _sigterm_handler_kept(), _daemons_deaf():
            ray.init(address="local", runtime_env=runtime_env, **options)
        _own_cluster = node_id()


def stop_ray() -> None:
    """Shuts Ray down if `start_ray` started it. That also happens when the process exits."""
    if ray_is_ours():
        sys.modules["ray"].shutdown()


def node_id() -> str:
    return sys.modules["ray"].get_runtime_context().get_node_id()


@contextlib.contextmanager
def _daemons_kept_local() -> Iterator[None]:
    """Ray has no one switch for this. Its daemons inherit these, and this process is put back."""
    from ray._private import ray_constants

    settings = {
        **_token_settings(),
        "HOME": str(_scratch_home()),
        "PYTHONUSERBASE": site.getuserbase(),
        # Despite its name, this decides on Linux too whether Ray binds to a routable address.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        # No such scheme exists, so the notice that reports are off is never sent either.
        "RAY_USAGE_STATS_REPORT_URL": "off://",
    }
    before = {name: os.environ.get(name) for name in settings}
    # Ray read the variable when it was imported, which may have been long ago.
    was_routable, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    os.environ.update(settings)
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = was_routable
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _scratch_home() -> Path:
    """A home whose bootstrap file stops Ray from asking cloud metadata hosts where it runs."""
    home = Path(tempfile.mkdtemp(prefix="rollflow-ray-home-"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return home


def _token_settings() -> dict[str, str]:
    """Daemons and workers have different homes, yet must read the user's one token."""
    from ray._private.authentication import authentication_token_setup

    authentication_token_setup.ensure_token_if_auth_enabled()
    token = Path.home() / ".ray" / "auth_token"
    chosen_by_user = {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys()
    return {"RAY_AUTH_TOKEN_PATH": str(token)} if token.exists() and not chosen_by_user else {}


@contextlib.contextmanager
def _sigterm_handler_kept() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextlib.contextmanager
def _daemons_deaf() -> Iterator[None]:
    """Such signals go to a whole process group. Ray must outlive them, for the driver to save."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ENDING_SIGNALS) if ENDING_SIGNALS else ()
    try:
        yield
    finally:
        if ENDING_SIGNALS:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
