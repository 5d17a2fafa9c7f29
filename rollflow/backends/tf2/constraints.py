"""What Keras layers require of their trained weights after each step."""

from collections.abc import Callable

import keras
import tensorflow as tf

from rollflow.backends.tf2.naming import layers_of

Constraint = Callable[[tf.Tensor], tf.Tensor]


def spectrally_normalized(model: keras.Layer) -> set[int]:
    """The ids of the kernels that a `SpectralNormalization` wraps."""
    layers = (layer for _, layer in layers_of(model) if layer.built)
    return {id(x.kernel) for x in layers if isinstance(x, keras.layers.SpectralNormalization)}


def constraints_of(model: keras.Layer) -> dict[int, list[Constraint]]:
    """By the id of each trained variable that has any."""
    spectral, found = spectrally_normalized(model), {}
    for variable in model.trainable_variables:
        own = [variable.constraint] if variable.constraint else []
        if id(variable) in spectral:
            own.append(_with_spectral_norm_of_one)
        if own:
            found[id(variable)] = own
    return found


def constrained(value: tf.Tensor, constraints: list[Constraint]) -> tf.Tensor:
    for constraint in constraints:
        value = constraint(value)
    return value


def _with_spectral_norm_of_one(kernel: tf.Tensor) -> tf.Tensor:
    """The layer would estimate the norm in each call, and so change the weight within a loss."""
    norm = tf.linalg.svd(tf.reshape(kernel, (-1, kernel.shape[-1])), compute_uv=False)[0]
    return tf.math.divide_no_nan(kernel, norm)
