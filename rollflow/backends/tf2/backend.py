"""TensorFlow's side of the `Backend` protocol."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from rollflow.backends.tf2 import compat, devices, models, randomness, running
from rollflow.backends.tf2 import state as state
from rollflow.backends.tf2 import weights as weights
from rollflow.backends.tf2.updater import TFUpdater
from rollflow.core.nests import Nest
from rollflow.core.settings import Config
from rollflow.learning.hyper import Hyper
from rollflow.learning.placement import Placement

DefaultModel = models.DefaultModel
make_model = models.make_model
make_updater = TFUpdater

acting = running.acting
make_runner = running.Runner
to_tensors = running.to_tensors
to_arrays = running.to_arrays

seed_generator = randomness.seed_generator
get_random_state = randomness.get_random_state
set_random_state = randomness.set_random_state


def start(config: Config, model_is_small: bool) -> None:
    devices.configure(config)
    devices.choose_threads(config, model_is_small)
    compat.check_keras()
    devices.for_towers(Placement.for_policy(config))


def make_recorder(model: Any) -> None:
    """Returns None, since the runner traces the model instead."""


def make_hyper(placement: Placement) -> Hyper:
    def make_scalar(value: float) -> tf.Variable:
        with tf.device(devices.for_towers(placement)[0]):
            return tf.Variable(value, trainable=False, dtype=tf.float32)

    return Hyper(make_scalar, lambda scalar, value: scalar.assign(value))


def compile_forward(model: Any, result: int, threads: int | None) -> Callable[[Nest, Any], None]:
    return lambda obs, arrays: None
