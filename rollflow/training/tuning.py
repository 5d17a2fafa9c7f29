"""The only module that imports Tune: a trainer's base class, and what a trial needs."""

import functools
from collections.abc import Iterator
from pathlib import PurePath
from types import FunctionType
from typing import TYPE_CHECKING, Any

import gymnasium

from rollflow.core.errors import ConfigError
from rollflow.core.pickling import code_digest, digest, text_digest
from rollflow.core.ray_compat import check_trainable_fields, start_tunes_ray_with
from rollflow.core.ray_runtime import import_ray, start_ray
from rollflow.core.registry import Registry
from rollflow.core.settings import Config
from rollflow.envs.creation import ENVS, make_from_spec
from rollflow.policies.config import PolicyConfig
from rollflow.training.config import RunConfig
from rollflow.training.evaluation import EvaluationConfig
from rollflow.workers import cluster
from rollflow.workers.actors import RESOURCE_ADVICE
from rollflow.workers.cluster import Bundle

try:
    import ray
    from ray import tune
    from ray.tune.result import TRIAL_INFO
except ImportError:
    _HAS_TUNE = False
else:
    _HAS_TUNE = True
    start_tunes_ray_with(start_ray)

if TYPE_CHECKING or _HAS_TUNE:
    Trainable = tune.Trainable
else:

    class Trainable:
        """Stands in for Tune's class where Ray is not installed."""

        logdir = trial_resources = None
        trial_id = trial_name = "default"

        def log_result(self, result: dict[str, Any]) -> None:
            """Override it to see each result."""


def is_trial(config: Config, storage: Any) -> bool:
    """Whether Tune gave a trainer these arguments. Raises if this Tune cannot run it."""
    if storage is None and not (_HAS_TUNE and TRIAL_INFO in config):
        return False
    import_ray("A trial", "ray.tune")
    check_trainable_fields(Trainable)
    return True


def local_folder(storage: Any) -> str | None:
    """Returns the folder of a trial's results, unless it is in remote storage."""
    is_local = storage is not None and storage.storage_filesystem.type_name == "local"
    return storage.trial_fs_path if is_local else None


def is_restored_by_tune(checkpoint: Any) -> bool:
    """Whether it is one of the objects that `Trainable.restore` takes."""
    return not isinstance(checkpoint, str | PurePath | tune.Result)


class SavedCheckpoint(str):
    """The path or address of a checkpoint, as `Trainer.save` returns it outside Tune."""

    @property
    def checkpoint(self) -> Any:
        """The same as a `tune.Checkpoint`, as on what Tune's own `save` returns."""
        import_ray("A tune.Checkpoint", "ray.tune")
        return tune.Checkpoint(str(self))


def trial_resources(config: Config) -> Any:
    """Returns a bundle for the trainer and one for each worker, or None for Tune's default.

    It waits while an autoscaler makes room, and raises `ConfigError` if there never will be any.
    """
    import_ray("A trial", "ray.tune")
    cpu_keys = "num_workers", "num_cpus_per_worker", "num_cpus_for_driver"
    gpu_keys = "num_gpus", "num_gpus_per_worker", "_fake_gpus"
    try:
        cpus = RunConfig.read({key: config[key] for key in cpu_keys if key in config})
        gpus = PolicyConfig.read({key: config[key] for key in gpu_keys if key in config})
        key = "evaluation_num_workers"
        evaluating = EvaluationConfig.read({key: config.get(key, 0)})[key]
    except ConfigError:
        return None  # The trial will say why, and the other trials need not stop for it.
    workers, cpus_each, own_cpus = (cpus[key] for key in cpu_keys)
    own_gpus, gpus_each = (0 if gpus["_fake_gpus"] else gpus[key] for key in gpu_keys[:2])
    if not workers and not evaluating and not own_gpus and own_cpus == "auto":
        return None
    own = Bundle(1 if own_cpus == "auto" else own_cpus, own_gpus)
    others = [Bundle(cpus_each, gpus_each)] * workers + [Bundle(cpus_each, 0)] * evaluating
    if ray.is_initialized():
        try:
            _await_room(own, others)
        except ConfigError:
            if own_cpus != "auto":
                raise
            # In a synchronous plan the trainer and its workers take turns, so they can share.
            _await_room(own := own._replace(cpus=0), others)
    bundles = [bundle.as_dict() for bundle in (own, *filter(any, others))]
    return tune.PlacementGroupFactory(bundles if any(own) or bundles[1:] else [{"CPU": 0.01}])


def _await_room(own: Bundle, workers: list[Bundle]) -> None:
    total = cluster.amounts(Bundle(*map(sum, zip(own, *workers, strict=True))))
    what = f"A trial with {len(workers)} workers, which needs {total},"
    cluster.await_room([own, *workers], what, RESOURCE_ADVICE)


def share_registrations(config: Config) -> None:
    """Puts this process's registered names into Tune's registry, where a trial can find them."""
    Registry.share_all()
    env: Any = config.get("env")
    if isinstance(env, str) and env in gymnasium.registry and ENVS.find(env, shared=False) is None:
        entry_point = gymnasium.registry[env].entry_point
        if not (isinstance(entry_point, str) and entry_point.startswith(("gymnasium.", "ale_py."))):
            ENVS.share(env, functools.partial(make_from_spec, gymnasium.registry[env]))


def settings_digest(*parts: Any) -> str:
    """Returns a hash that ignores seeds, and identifies functions by their code."""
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
