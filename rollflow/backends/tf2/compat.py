"""The only module that uses the private names of TensorFlow and Keras.

Training cannot do without those of Keras, so `check_keras` refuses a release that lacks one.
"""

import functools
import random
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from rollflow.core.errors import ConfigError
from rollflow.core.notices import warn_once

STOCK_LAYERS = "keras.src.layers."
"""How the module names of Keras's own layers start."""


@functools.cache
def check_keras() -> None:
    """Raises `ConfigError` unless Keras has every private name that this module uses."""
    try:
        from keras.src.layers import Layer
        from keras.src.random.seed_generator import global_seed_generator

        layer = Layer(name="probe")
        _ = layer._layers, layer._clear_losses, layer._tracker.unlock
        _ = keras.Variable._direct_assign, global_seed_generator
    except (ImportError, AttributeError) as error:
        raise ConfigError(
            f"framework='tf2' cannot run on Keras {keras.__version__} ({error}). "
            "It is tested with Keras 3.16 and TensorFlow 2.22."
        ) from error


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """Returns the layers directly within a layer."""
    return layer._layers


def clear_losses(layer: keras.Layer) -> None:
    """Forgets the losses that earlier calls of the layer added."""
    layer._clear_losses()


def allow_new_variables(layer: keras.Layer) -> None:
    """Lets a layer that has been built take more variables."""
    layer._tracker.unlock()


def assign_directly(variable: keras.Variable, value: Any) -> None:
    """Assigns to a variable even within a `StatelessScope`."""
    variable._direct_assign(value)


def make_global_seed_generator() -> None:
    """Makes the generator of unseeded `keras.random` calls, if it does not exist yet."""
    from keras.src.random.seed_generator import global_seed_generator

    with tf.init_scope():
        global_seed_generator()


def eager_generator() -> tuple[int, random.Random] | None:
    """Returns the global seed and the generator that seeds eager `tf.random` calls, if seeded."""
    try:
        from tensorflow.python.eager import context

        seed = context.global_seed()
        return None if seed is None else (seed, context.context()._rng)
    except (ImportError, AttributeError):
        warn_once(f"On TensorFlow {tf.__version__}, checkpoints miss the state of tf.random.")
        return None


def traced(function: Callable[..., Any], *examples: Any, xla: bool = False) -> Callable[..., Any]:
    """Traces a function of nests of tensors. Calls must give the examples' structure and shapes.

    TensorFlow would check both on every call, which takes longer than a small update does.
    """

    def flat(*tensors: tf.Tensor) -> Any:
        return function(*tf.nest.pack_sequence_as(examples, tensors))

    graph = tf.function(flat, jit_compile=xla, autograph=False)
    concrete = graph.get_concrete_function(*tf.nest.flatten(examples))
    unchecked = getattr(getattr(concrete, "inference_fn", None), "call_preflattened", None)
    if unchecked is None:
        warn_once(f"On TensorFlow {tf.__version__}, small updates are slower.")
        return lambda *arguments: concrete(*tf.nest.flatten(arguments))
    return lambda *arguments: unchecked([*tf.nest.flatten(arguments), *concrete.captured_inputs])
