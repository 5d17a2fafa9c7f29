"""TensorFlow's side of the `Backend` protocol."""

from typing import Any

import tensorflow as tf

from rollflow.backends.tf2 import (
    compat,
    devices,
    extra_weights,
    models,
    randomness,
    running,
    state,
    weights,
)
from rollflow.backends.tf2.updater import TFUpdater
from rollflow.core.settings import Config
from rollflow.learning.hyper import Hyper
from rollflow.learning.placement import Placement

DefaultModel = models.DefaultModel
make_model = models.make_model
make_updater = TFUpdater

add_weights = extra_weights.add_weights
added_weights = extra_weights.added_weights
run_with = extra_weights.run_with
make_polyak_update = extra_weights.make_polyak_update

acting = running.acting
make_runner = running.Runner
to_tensors = running.to_tensors
to_arrays = running.to_arrays

seed_generator = randomness.seed_generator
get_random_state = randomness.get_random_state
set_random_state = randomness.set_random_state

get_weights = weights.get_weights
weight_shapes = weights.weight_shapes
set_weights = weights.set_weights
as_weights = state.as_weights
has_buffers = state.has_buffers
get_buffers = state.get_buffers
get_trainable = state.get_trainable
set_trainable = state.set_trainable
attribute_holders = state.attribute_holders
attribute_slots = state.attribute_slots
is_plain_tensor = state.is_plain_tensor
is_stateless_module = state.is_stateless_module
assigned = state.assigned
eval_mode = state.eval_mode
training_mode = state.training_mode


def start(config: Config, model_is_small: bool) -> None:
    devices.configure(config)
    devices.choose_threads(config, model_is_small)
    compat.check_keras()
    devices.for_towers(Placement.for_policy(config))


def make_recorder(model: Any) -> None:
    """Its runner traces the model instead."""


def make_hyper(placement: Placement) -> Hyper:
    def make_scalar(value: float) -> tf.Variable:
        with tf.device(devices.for_towers(placement)[0]):
            return tf.Variable(value, trainable=False, dtype=tf.float32)

    return Hyper(make_scalar, lambda scalar, value: scalar.assign(value))
