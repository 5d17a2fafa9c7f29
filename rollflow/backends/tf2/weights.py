"""TensorFlow's side of `ModelWeights`: reading, writing, adding and swapping a model's weights."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rollflow.backends.backend import name_taken
from rollflow.backends.tf2.models import DefaultModel, PolicyModel, WatchedVariable
from rollflow.backends.tf2.naming import NormalizationTables
from rollflow.core.nests import map_leaves


def read(model: PolicyModel, copy: bool = True) -> dict[str, np.ndarray]:
    if isinstance(model, DefaultModel):
        arrays = model.arrays()
        return {name: arrays[name].copy() if copy else arrays[name] for name in model.by_name}
    return {name: weight.to_array() for name, weight in model.named_weights().items()}


def shapes(model: PolicyModel) -> Mapping[str, Any]:
    return model.arrays() if isinstance(model, DefaultModel) else model.named_weights()


def write(model: PolicyModel, weights: Mapping[str, np.ndarray]) -> None:
    if isinstance(model, DefaultModel):
        model.assign_all(weights)
        return
    named = {name: weight for name, weight in model.named_weights().items() if name in weights}
    arrays = {name: np.array(weights[name], w.variable.dtype) for name, w in named.items()}
    with NormalizationTables(model).following_the_weights():
        for name, weight in named.items():
            weight.variable.assign(weight.to_own(arrays[name]))


def add(model: PolicyModel, weights: Mapping[str, np.ndarray], trained: bool) -> None:
    own = {n.partition(".")[0] for n in model.named_weights() if n not in model.added_by_name}
    for name in weights:
        if (first := name.partition(".")[0]) in own:
            raise name_taken(model, name, first)
    with tf.device(model.home):
        arrays = ((name, np.array(array, np.float32)) for name, array in weights.items())
        model.add_named({n: WatchedVariable(a, trainable=trained, name=n) for n, a in arrays})


def added(model: PolicyModel) -> dict[str, tf.Tensor]:
    return {name: tf.convert_to_tensor(variable) for name, variable in model.added_by_name.items()}


def current(model: PolicyModel, names: Iterable[str]) -> dict[str, tf.Tensor]:
    named = model.named_weights()
    return {n: named[n].to_shared(tf.convert_to_tensor(named[n].variable)) for n in names}


def run_with(model: PolicyModel, weights: Mapping[str, tf.Tensor], run: Callable[[], Any]) -> Any:
    # Keras's scopes do not nest, so this one is given every value of the one around it.
    values = {id(variable): tf.convert_to_tensor(variable) for variable in model.variables}
    named = model.named_weights()
    values |= {id(named[name].variable): named[name].to_own(w) for name, w in weights.items()}
    with keras.StatelessScope([(v, values[id(v)]) for v in model.variables]):
        return run()


def without_gradient(run: Callable[[], Any]) -> Any:
    return map_leaves(lambda x: None if x is None else tf.stop_gradient(x), run())


def make_polyak_update(model: PolicyModel, sources: Mapping[str, str]) -> Callable[[float], None]:
    named = model.named_weights()
    pairs = [(named[target].variable, named[source]) for target, source in sources.items()]

    def move(share: tf.Tensor) -> None:
        for target, source in pairs:
            goal = tf.cast(source.to_shared(source.variable), tf.float32)
            target.value.assign((1 - share) * target.value + share * goal)

    traced = tf.function(move, autograph=False).get_concrete_function(tf.TensorSpec(()))

    def update(share: float) -> None:
        traced(tf.constant(share, tf.float32))
        for target, _ in pairs:
            target.copies.pop(target.name, None)

    return update
