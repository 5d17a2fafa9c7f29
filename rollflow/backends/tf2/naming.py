"""A Keras model's weights under the names and in the layouts that PyTorch would give them.

Keras numbers its own names per process, so they would differ between a worker and the learner.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from rollflow.backends.tf2 import compat
from rollflow.core.errors import ConfigError

_NAMES = {
    "kernel": "weight",
    "gamma": "weight",
    "embeddings": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
_CONVOLUTIONS = (f"Conv{n}D{kind}" for n in (1, 2, 3) for kind in ("", "Transpose"))
_TRANSPOSED = tuple(getattr(keras.layers, name) for name in ("Dense", *_CONVOLUTIONS))


class NamedWeight(NamedTuple):
    """A variable, with the transpose that gives it the layout which the backends share."""

    variable: keras.Variable
    axes: tuple[int, ...] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        own = tuple(self.variable.shape)
        return own if self.axes is None else tuple(own[axis] for axis in self.axes)

    @property
    def dtype(self) -> str:
        return self.variable.dtype

    def to_shared(self, value: Any) -> tf.Tensor:
        return tf.convert_to_tensor(value) if self.axes is None else tf.transpose(value, self.axes)

    def to_array(self) -> np.ndarray:
        """Returns a copy in the shared layout. A float that NumPy lacks is widened to float32."""
        array = np.asarray(self.to_shared(self.variable)).copy()
        return array if array.dtype.isbuiltin == 1 else array.astype(np.float32)

    def to_own(self, value: Any) -> Any:
        return value if self.axes is None else tf.transpose(value, np.argsort(self.axes))


def name_weights(model: keras.Layer) -> dict[str, NamedWeight]:
    """Names each weight by the attributes that lead to it, such as `body.0.weight`."""
    named: dict[str, NamedWeight] = {}
    seen: set[int] = set()
    for path, layer in layers_of(model):
        attributes = {id(value): name for name, value in _members(layer)}
        below = {id(weight) for child in compat.sublayers(layer) for weight in child.weights}
        for weight in layer.weights:
            if id(weight) in seen or id(weight) in below:
                continue
            seen.add(id(weight))
            name, axes = attributes.get(id(weight), weight.name), None
            if _is_stock(layer) and weight.name in _NAMES:
                name = _NAMES[weight.name]
                if weight.name == "kernel" and isinstance(layer, _TRANSPOSED):
                    axes = (weight.ndim - 1, weight.ndim - 2, *range(weight.ndim - 2))
            while path + name in named:
                name += "_"
            named[path + name] = NamedWeight(weight, axes)
    return named


def _is_stock(layer: keras.Layer) -> bool:
    bases = (cls for cls in type(layer).__mro__ if cls is not keras.Layer)
    return any(cls.__module__.startswith(compat.STOCK_LAYERS) for cls in bases)


def layers_of(model: keras.Layer) -> Iterator[tuple[str, keras.Layer]]:
    """Yields the model and each layer within it once, with the prefix of its weights' names."""
    seen: set[int] = set()

    def walk(path: str, layer: keras.Layer) -> Iterator[tuple[str, keras.Layer]]:
        if id(layer) in seen:
            return
        seen.add(id(layer))
        yield path, layer
        if isinstance(layer, keras.Sequential | keras.Function):
            inner = [c for c in layer.layers if not isinstance(c, keras.layers.InputLayer)]
            children = [(str(index), child) for index, child in enumerate(inner)]
        else:
            children = [(n, v) for n, v in _members(layer) if isinstance(v, keras.Layer)]
            children += [(str(index), child) for index, child in enumerate(compat.sublayers(layer))]
        for name, child in children:
            yield from walk(f"{path}{name}.", child)

    return walk("", model)


def _members(layer: keras.Layer) -> Iterator[tuple[str, Any]]:
    """Yields a layer's attributes, and the items of those that are lists or dictionaries."""

    def within(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, Mapping | list | tuple):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from within(f"{name}.{key}", item)
        else:
            yield name, value

    for name, value in vars(layer).items():
        if not is_bookkeeping(name):
            yield from within(name, value)


def is_bookkeeping(name: str) -> bool:
    """Whether it is an attribute that Keras, TensorFlow's tracking or our base class keeps."""
    return name in _blank_attributes() or name.startswith(
        ("_self_", "_training", "_call", "_added")
    )


@functools.cache
def _blank_attributes() -> frozenset[str]:
    return frozenset(vars(keras.Model(name="blank")))


def refuse_untracked_variables(model: keras.Layer) -> None:
    """Raises `ConfigError` if a layer holds a trainable `tf.Variable`."""
    for path, layer in layers_of(model):
        for name, value in _members(layer):
            held = value.variables if isinstance(value, tf.Module) else [value]
            if any(isinstance(one, tf.Variable) and one.trainable for one in held):
                raise ConfigError(
                    f"{type(model).__name__}'s {path}{name} holds a tf.Variable, which Keras 3 "
                    "does not track, so it would never be trained. Make it with self.add_weight."
                )


class NormalizationTables:
    """Tracks the copies of its weights that a `Normalization` layer uses and a graph freezes."""

    def __init__(self, model: keras.Layer) -> None:
        layers = (layer for _, layer in layers_of(model))
        found = (x for x in layers if isinstance(x, keras.layers.Normalization) and x.built)
        self._copies = [(layer, layer.mean) for layer in found]

    def have_changed(self) -> bool:
        return any(layer.mean is not copy for layer, copy in self._copies)

    @contextlib.contextmanager
    def following_the_weights(self) -> Iterator[None]:
        """Renews the copies of each layer whose weights the block changes."""
        before = [layer.get_weights() for layer, _ in self._copies]
        yield
        for (layer, _), old in zip(self._copies, before, strict=True):
            if not all(map(np.array_equal, layer.get_weights(), old)):
                layer.finalize_state()
