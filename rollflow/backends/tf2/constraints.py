"""What Keras layers require of their trained weights after each step."""

from collections.abc import Callable

import keras
import tensorflow as tf

from rollflow.backends.tf2.naming import layers_of

Constraint = Callable[[tf.Tensor], tf.Tensor]


def spectrally_normalized(model: keras.Layer) -> set[int]:
    """Returns the ids of the kernels that a `SpectralNormalization` wraps."""
    layers = (layer for _, layer in layers_of(model) if layer.built)
    return {id(x.kernel) for x in layers if isinstance(x, keras.layers.SpectralNormalization)}


def constraints_of(model: keras.Layer) -> dict[int, list[Constraint]]:
    """Returns the constraints of each trained variable that has any, by the variable's id."""
    spectral, found = spectrally_normalized(model), {}
    for variable in model.trainable_variables:
        own = [variable.constraint] if variable.constraint else []
        if id(variable) in spectral:
            own.append(_with_spectral_norm_of_one)
        if own:
            found[id(variable)] = own
    return found


def _with_spectral_norm_of_one(kernel: tf.Tensor) -> tf.Tensor:
    """Divides by the exact norm. The layer's own estimate would change the weight in a loss."""
    norm = tf.linalg.svd(tf.reshape(kernel, (-1, kernel.shape[-1])), compute_uv=False)[0]
    return tf.math.divide_no_nan(kernel, norm)
