"""What Tune needs to know before it starts a trial."""

import functools
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import gymnasium
import ray
from ray.tune import PlacementGroupFactory

from rollflow.core.errors import ConfigError
from rollflow.core.pickling import code_digest, digest, text_digest
from rollflow.core.registry import Registry
from rollflow.core.settings import Config
from rollflow.envs.creation import ENVS, make_from_spec
from rollflow.policies.config import PolicyConfig
from rollflow.training.config import RunConfig

_KEYS = ("num_workers", "num_cpus_per_worker", "num_cpus_for_driver")
_GPU_KEYS = ("num_gpus", "num_gpus_per_worker", "_fake_gpus")


def trial_resources(config: Config) -> PlacementGroupFactory | None:
    """One bundle for the trainer and one per worker, so that a trial starts only when all fit."""
    try:
        settings = RunConfig.read({key: config[key] for key in _KEYS if key in config})
        settings |= PolicyConfig.read({key: config[key] for key in _GPU_KEYS if key in config})
    except ConfigError:
        return None  # The trial will say why, and the other trials need not stop for it.
    workers, each, driver = (settings[key] for key in _KEYS)
    own_gpus, gpus_each = (0 if settings["_fake_gpus"] else settings[key] for key in _GPU_KEYS[:2])
    if not workers and not own_gpus and driver == "auto":
        return None  # Tune's one CPU, or what `resources_per_trial` says.
    available, gpus = (
        ray.cluster_resources().get(kind, 0) if ray.is_initialized() else float("inf")
        for kind in ("CPU", "GPU")
    )
    if (wanted := own_gpus + workers * gpus_each) > gpus:
        raise ConfigError(
            f"A trial needs {wanted:g} GPUs, and would wait for ever on a Ray with {gpus:g}. "
            "Lower 'num_gpus' or 'num_gpus_per_worker', or set '_fake_gpus'."
        )
    if driver == "auto":
        # In a synchronous plan the trainer and its workers take turns, so they can share.
        driver = 1 if workers * each + 1 <= available else 0
    if (needed := driver + workers * each) > available:
        raise ConfigError(
            f"A trial with {workers} workers needs {needed:g} CPUs, and would wait for ever on a "
            f"Ray with {available:g}. Lower 'num_workers', or 'num_cpus_per_worker', which may be "
            "a fraction."
        )
    for_workers = [{"CPU": each, "GPU": gpus_each}] * workers if each or gpus_each else []
    bundles = [{"CPU": driver, "GPU": own_gpus}, *for_workers]
    return PlacementGroupFactory(bundles if needed or wanted else [{"CPU": 0.01}])


def share_registrations(config: Config) -> None:
    """A trial runs in another process, which has none of this one's names unless they are sent."""
    Registry.share_all()
    env: Any = config.get("env")
    if isinstance(env, str) and env in gymnasium.registry and ENVS.find(env, shared=False) is None:
        entry_point = gymnasium.registry[env].entry_point
        if not (isinstance(entry_point, str) and entry_point.startswith(("gymnasium.", "ale_py."))):
            ENVS.share(env, functools.partial(make_from_spec, gymnasium.registry[env]))


def settings_digest(*parts: Any) -> str:
    """The same for trials that differ only in their seeds. It goes by functions' code."""
    each = {f"{place}": _digest(part) for place, part in _leaves(parts, ()) if place[-1] != "seed"}
    return text_digest(repr(sorted(each.items())))[:12]


def _digest(value: Any) -> str:
    try:
        return digest(value, lambda part: getattr(part, "__code__", None) and _of_function(part))[0]
    except Exception:
        return type(value).__name__


def _of_function(function: Any) -> str:
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    settings = [value for value in closure if not isinstance(value, type | FunctionType)]
    return code_digest(function.__code__) + _digest([function.__defaults__, settings])


def _leaves(value: Any, place: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, type) and "<locals>" in value.__qualname__:  # Its name says too little.
        value = {name: part for name, part in vars(value).items() if name != "__dict__"}
    if isinstance(value, dict | tuple):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(part, (*place, key))
    else:
        yield place, value


# Names registered before Tune was imported. Later ones are shared as they come.
Registry.share_all()
