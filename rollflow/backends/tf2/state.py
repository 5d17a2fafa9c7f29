"""TensorFlow's side of `ModelState`: a model's running statistics, attributes and modes."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rollflow.backends.tf2 import randomness
from rollflow.backends.tf2.constraints import spectrally_normalized
from rollflow.backends.tf2.models import DefaultModel, PolicyModel
from rollflow.backends.tf2.naming import is_bookkeeping, layers_of
from rollflow.core.errors import ConfigError
from rollflow.models.python_values import PythonValues
from rollflow.models.state import Slot, is_library_code


def as_weights(given: Mapping[str, Any]) -> Mapping[str, Any]:
    return given


def has_buffers(model: PolicyModel) -> bool:
    added = {id(variable) for variable in model.added_by_name.values()}
    return any(id(variable) not in added for variable in model.non_trainable_weights)


def get_buffers(model: PolicyModel) -> dict[str, np.ndarray]:
    others = {id(v) for v in (*model.trainable_variables, *model.added_by_name.values())}
    named = model.named_weights().items()
    return {n: w.to_array() for n, w in named if id(w.variable) not in others}


def get_trainable(model: PolicyModel) -> dict[str, bool]:
    return {path: layer.trainable for path, layer in layers_of(model)}


def set_trainable(model: PolicyModel, trainable: Mapping[str, bool]) -> None:
    for path, layer in layers_of(model):  # Outer ones first, since they set those within too.
        if trainable.get(path, layer.trainable) != layer.trainable:
            layer.trainable = trainable[path]


def attribute_holders(model: PolicyModel) -> dict[str, dict[str, Any]]:
    return {path.rstrip("."): vars(layer) for path, layer in layers_of(model)}


def attribute_slots(model: PolicyModel, only_users: bool = False) -> Iterator[Slot]:
    for path, layer in layers_of(model):
        is_stock = is_library_code(type(layer).__module__)
        # That layer's tensors are copies of its weights.
        if (is_stock and only_users) or isinstance(layer, keras.layers.Normalization):
            continue
        for name in vars(layer):
            if not (is_bookkeeping(name) or (is_stock and name.startswith("_"))):
                yield Slot(path + name, vars(layer), name)


def watch_values(model: PolicyModel, run: Callable[[], Any]) -> PythonValues:
    """Calls `run` with no lasting effect, and returns the Python values that a trace freezes."""

    def find() -> tuple[list[Any], list[Slot]]:
        return [layer for _, layer in layers_of(model)], list(attribute_slots(model))

    if isinstance(model, DefaultModel):
        return PythonValues(lambda: ([], []), run)
    untrained = [(v, tf.convert_to_tensor(v)) for v in model.non_trainable_variables]
    generators = randomness.get_random_state()
    values = PythonValues(find, run)
    randomness.set_random_state(generators)
    for variable, value in untrained:
        variable.assign(value)
    return values


def is_stateless_module(value: Any) -> bool:
    """Always false, since Keras does not let a built model take another layer."""
    return False


def is_plain_tensor(value: Any) -> bool:
    if isinstance(value, tf.Tensor):
        return not tf.is_symbolic_tensor(value) and value.dtype != tf.string
    return isinstance(value, tf.Variable)


def assigned(old: Any, array: np.ndarray, model: PolicyModel) -> Any:
    if not is_plain_tensor(old):
        return tf.constant(array)
    if np.array_equal(old.numpy(), array):
        return old
    new = tf.cast(array, old.dtype)
    if isinstance(old, tf.Variable):
        old.assign(new)
        return old
    return new


def eval_mode(model: PolicyModel) -> None:
    """Does nothing, since a Keras layer is told its mode in each call."""


@contextlib.contextmanager
def training_mode(model: PolicyModel) -> Iterator[None]:
    """Dropout stays off, and only variables that are not trained keep what they are assigned."""
    dropouts = [x for _, x in layers_of(model) if isinstance(x, keras.layers.Dropout)]
    rates = [layer.rate for layer in dropouts]
    trained = [(variable, tf.convert_to_tensor(variable)) for variable in model.trainable_variables]
    for layer in dropouts:
        layer.rate = 0.0
    model.__dict__["_training"] = True
    try:
        yield
    finally:
        model.__dict__["_training"] = False
        for layer, rate in zip(dropouts, rates, strict=True):
            layer.rate = rate
        assigned_to = [(v, old) for v, old in trained if not np.array_equal(v, old, equal_nan=True)]
        for variable, old in assigned_to:
            variable.assign(old)
    for variable, _ in assigned_to:
        if id(variable) not in spectrally_normalized(model):
            raise ConfigError(
                f"A layer assigns to its trained weight {variable.path} in training mode, so the "
                "learner's outputs would differ from the sampler's. Give the weight a constraint."
            )
