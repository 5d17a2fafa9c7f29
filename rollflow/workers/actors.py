"""The Ray resources that a worker's actor reserves."""

from typing import Any

from rollflow.core.errors import ConfigError
from rollflow.core.ray_runtime import ray_is_ours, start_ray


def worker_actor_class(
    worker_class: type, num_workers: int, cpus_each: float, gpus_each: float, restarts: bool
) -> Any:
    """Returns the actor class for a set's workers. Refuses a request that could never be met."""
    import ray

    start_ray()
    actor_class: Any = ray.remote(worker_class)
    if num_workers * gpus_each > (gpus := ray.cluster_resources().get("GPU", 0)):
        raise ConfigError(
            f"{num_workers} workers with {gpus_each:g} GPUs each would wait for ever on a Ray with "
            f"{gpus:g}. Lower 'num_gpus_per_worker' or 'num_workers', or set '_fake_gpus'."
        )
    options = {"num_gpus": gpus_each, "max_restarts": -1 if restarts else 0}
    if ray_is_ours():
        # Nobody shares this Ray, so reserving CPUs could only make workers wait for ever.
        threads = {"OMP_NUM_THREADS": str(int(cpus_each))} if cpus_each >= 2 else {}
        environment = {"env_vars": threads} if threads else None
        return actor_class.options(num_cpus=0, runtime_env=environment, **options)
    _check_cpus(num_workers, cpus_each)
    return actor_class.options(num_cpus=cpus_each, **options)


def _check_cpus(num_workers: int, cpus_each: float) -> None:
    import ray

    if (group := ray.util.get_current_placement_group()) is not None:
        room = [bundle.get("CPU", 0) for bundle in group.bundle_specs]
        own = ray.get_runtime_context().get_assigned_resources().get("CPU", 0)
        if num_workers * cpus_each > sum(room) - own + 1e-6:
            raise ConfigError(
                f"{num_workers} workers with {cpus_each:g} CPUs each would wait for ever in a "
                f"trial that has {sum(room) - own:g} to spare. Let the trainer declare them."
            )
    cpus = ray.cluster_resources().get("CPU", 0)
    if num_workers * cpus_each > cpus:
        raise ConfigError(
            f"{num_workers} workers with {cpus_each:g} CPUs each would wait for ever on a Ray with "
            f"{cpus:g}. Lower 'num_workers', or 'num_cpus_per_worker' to {cpus / num_workers:.2g}."
        )
