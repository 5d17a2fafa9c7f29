"""TensorFlow's devices and threads, which are fixed once its runtime has started."""

import contextlib
import itertools
import os
from typing import Any

import tensorflow as tf

from rollflow.core.notices import warn_once
from rollflow.core.settings import Config
from rollflow.learning.placement import Placement

CPU = "/device:CPU:0"
# Split ahead of need, since an operator may ask for fake GPUs after the runtime has started.
_LOGICAL_CPUS = 8


def configure(config: Config) -> None:
    """Sets up the devices, except where the user has, or the runtime has already started."""
    placement, gpus = Placement.for_policy(config), tf.config.list_physical_devices("GPU")
    with contextlib.suppress(RuntimeError):
        if config.get("worker_index") and not placement.real_gpus:
            tf.config.set_visible_devices([], "GPU")
        for gpu in gpus:
            if not tf.config.get_logical_device_configuration(gpu):
                # Otherwise it takes all of a GPU's memory, which trials may be sharing.
                tf.config.experimental.set_memory_growth(gpu, True)
        cpu = tf.config.list_physical_devices("CPU")[0]
        if not tf.config.get_logical_device_configuration(cpu):
            parts = [tf.config.LogicalDeviceConfiguration()] * max(_LOGICAL_CPUS, placement.towers)
            tf.config.set_logical_device_configuration(cpu, parts)


def choose_threads(config: Config, model_is_small: bool) -> None:
    """Applies `num_threads`, or warns that it is too late for that."""
    wanted, now = config["num_threads"], tf.config.threading.get_intra_op_parallelism_threads()
    if wanted == "auto":
        if now == 1 and not model_is_small and not config.get("worker_index"):
            warn_once("TensorFlow has already started with 1 thread, which may slow this model.")
        # Ray limits a worker's threads by this variable, which TensorFlow does not read.
        allowed = os.environ.get("OMP_NUM_THREADS", "") if config.get("worker_index") else ""
        wanted = now or (1 if model_is_small else int(allowed) if allowed.isdigit() else 0)
    try:
        tf.config.threading.set_intra_op_parallelism_threads(wanted)
    except RuntimeError:
        if config["num_threads"] != "auto":
            warn_once(f"TensorFlow has already started, so it cannot change to {wanted} threads.")


def for_towers(placement: Placement) -> list[str]:
    """Returns each tower's device. Raises `ConfigError` if there are too few GPUs."""
    if placement.real_gpus:
        gpus = tf.config.list_logical_devices("GPU")
        placement.check_available(len(gpus), "TensorFlow")
        return [gpu.name for gpu in gpus[: placement.gpus]]
    cpus = [cpu.name for cpu in tf.config.list_logical_devices("CPU")]
    if len(cpus) < placement.towers:
        warn_once(
            f"TensorFlow had started with {len(cpus)} logical CPU devices, so the "
            f"{placement.towers} fake GPUs share those."
        )
    return list(itertools.islice(itertools.cycle(cpus), placement.towers))


def upload(value: Any, device: str) -> tf.Tensor:
    """Copies an array to a device."""
    with tf.device(device):
        return tf.constant(value) if device == CPU else tf.identity(tf.constant(value))
