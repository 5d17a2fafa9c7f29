"""Layers as functions of named weights, which every backend runs, and NumPy too.

Dense weights are [out, in]; convolutions are [out, in, height, width].
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rollflow.core.errors import ConfigError
from rollflow.core.nests import Nest
from rollflow.core.settings import Config
from rollflow.envs.spaces import SpaceLayout
from rollflow.models import features
from rollflow.tensors import numpy_ops, ops
from rollflow.tensors.ops import Tensor

Weights = Mapping[str, Tensor]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": ops.tanh,
    "relu": ops.relu,
    "elu": ops.elu,
    "silu": ops.silu,
    "swish": ops.silu,
    "linear": lambda x: x,
}


class Layer(NamedTuple):
    """A dense or convolutional layer: its weights' names, shape and initial gain."""

    weight: str
    bias: str
    shape: tuple[int, ...]
    gain: float
    stride: int = 1

    def __call__(self, weights: Weights, x: Tensor) -> Tensor:
        if len(self.shape) == 2:
            linear = ops.precise_linear if self.weight.endswith(".head.weight") else ops.linear
            return linear(x, weights[self.weight], weights[self.bias])
        return ops.conv2d(x, weights[self.weight], weights[self.bias], self.stride)

    def on_last_axis(self, weights: Weights, x: Tensor) -> Tensor:
        rows = self(weights, ops.reshape(x, (-1, self.shape[1])))
        return ops.reshape(rows, (*x.shape[:-1], self.shape[0]))


def layer(name: str, shape: tuple[int, ...], gain: float = 2**0.5, stride: int = 1) -> Layer:
    return Layer(f"{name}.weight", f"{name}.bias", shape, gain, stride)


class Trunk:
    """Convolutions over each image, then dense layers over those and all the other leaves.

    It ignores the leaves whose indices are in `unread`.
    """

    def __init__(
        self,
        name: str,
        leaves: list[Any],
        is_image: list[bool],
        config: Config,
        unread: Collection[int] = (),
    ) -> None:
        self.name = name
        self.read = [index for index in range(len(leaves)) if index not in unread]
        self._activation = _ACTIVATIONS[config["fcnet_activation"]]
        self._convs: dict[int, list[Layer]] = {}
        self.width = 0
        for index in self.read:
            if is_image[index]:
                self._add_convs(f"{name}.conv{len(self._convs)}", index, leaves[index], config)
            else:
                self.width += features.vector_size(leaves[index])
        self._dense = []
        for depth, width in enumerate(config["fcnet_hiddens"]):
            # Orthogonal weights spread their input over all units, so a wider layer's are faint.
            gain = math.sqrt(2 * max(width / max(self.width, 1), 1))
            self._dense.append(layer(f"{name}.hidden.{depth}", (width, self.width), gain))
            self.width = width
        self.layers = [conv for convs in self._convs.values() for conv in convs] + self._dense

    def _add_convs(self, name: str, index: int, leaf: Any, config: Config) -> None:
        channels, *sides = features.image_shape(leaf, 1) or ()
        self._convs[index] = []
        for depth, (out, kernel, stride) in enumerate(config["conv_filters"]):
            conv = layer(f"{name}.{depth}", (out, channels, *kernel), stride=stride)
            conv, sides = self._conv(conv, sides, depth == len(config["conv_filters"]) - 1)
            if any(size > side for size, side in zip(kernel, sides, strict=True)):
                raise ConfigError(
                    f"Layer {depth} of 'model.conv_filters' has a {kernel} kernel, but only "
                    f"{tuple(sides)} is left of images of shape {leaf.shape}. Use smaller kernels."
                )
            self._convs[index].append(conv)
            channels = out
            sides = [(side - size) // stride + 1 for size, side in zip(kernel, sides, strict=True)]
        self.width += channels * math.prod(sides)

    def _conv(self, conv: Layer, sides: list[int], is_last: bool) -> tuple[Layer, list[int]]:
        """Returns a convolution and the sides of what it runs on. A subclass may add padding."""
        return conv, sides

    def __call__(self, weights: Weights, inputs: list[Tensor]) -> Tensor:
        if self._convs:
            inputs = list(inputs)
        for index, convs in self._convs.items():
            x = inputs[index]
            for conv in convs:
                x = ops.relu(conv(weights, x))
            inputs[index] = ops.reshape(x, (x.shape[0], -1))
        x = ops.concat([inputs[index] for index in self.read])
        for dense in self._dense:
            x = self._activation(dense(weights, x))
        return x


def bound_dense(
    hidden: Iterable[Layer], head: Layer, activation: str, weights: Mapping[str, np.ndarray]
) -> Callable[[np.ndarray], np.ndarray]:
    """Returns these dense layers as one NumPy function, with every look-up done beforehand."""
    activate = getattr(numpy_ops, "silu" if activation == "swish" else activation, None)
    *layers, last = [(weights[one.weight].T, weights[one.bias]) for one in (*hidden, head)]

    def run(x: np.ndarray) -> np.ndarray:
        for weight, bias in layers:
            x = x.dot(weight)
            x += bias
            x = x if activation == "linear" else activate(x)  # type: ignore[misc]
        return x.dot(last[0]) + last[1]

    return run


class Encoding:
    """Turns observations into what a `Trunk` takes: a float tensor for each leaf."""

    def __init__(self, observations: SpaceLayout, config: Config) -> None:
        self._observations = observations
        self.is_image = _which_are_images(observations, config)
        first = observations.leaves[0]
        is_vector = isinstance(first, spaces.Box) and len(first.shape) == 1
        self.is_identity = is_vector and first.dtype == np.float32 and not observations.nested
        self._encoders = [
            (features.as_image if image else features.as_vector, leaf)
            for image, leaf in zip(self.is_image, observations.leaves, strict=True)
        ]

    def __call__(self, obs: Nest) -> list[Tensor]:
        values = zip(self._encoders, self._observations.flatten(obs), strict=True)
        return [encode(leaf, value) for (encode, leaf), value in values]


class SideNetwork:
    """A network shaped like the default one, for a policy to add to its model, such as a critic.

    Make it in `add_parts`, with `policy.observation_layout` as `observations` and
    `policy.config["model"]` as `model_config`. Then pass its `initial_weights` to
    `policy.add_weights`. Their names begin with `name`.

    In a loss, `network(policy.tensors(), batch["obs"])` returns `[rows, outputs]`. With
    `extra_inputs`, it takes a third argument of the shape `[rows, extra_inputs]`.
    """

    def __init__(
        self,
        name: str,
        observations: SpaceLayout,
        outputs: int,
        model_config: Config,
        extra_inputs: int = 0,
    ) -> None:
        self._encoded = Encoding(observations, model_config)
        more = [spaces.Box(-1, 1, (extra_inputs,))] if extra_inputs else []
        is_image = self._encoded.is_image + [False] * len(more)
        self._trunk = Trunk(name, observations.leaves + more, is_image, model_config)
        self._head = layer(f"{name}.head", (outputs, self._trunk.width), gain=1.0)

    def initial_weights(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Returns new weights by name, drawn from `rng`, for `policy.add_weights`."""
        return initial_weights([*self._trunk.layers, self._head], rng)

    def __call__(self, weights: Weights, obs: Nest, *extra: Tensor) -> Tensor:
        return self.on_encoded(weights, [*self._encoded(obs), *extra])

    def on_encoded(self, weights: Weights, inputs: Iterable[Tensor]) -> Tensor:
        """Runs it on inputs that are float tensors already, one for each leaf."""
        return self._head(weights, self._trunk(weights, list(inputs)))


def vector_network(name: str, inputs: int, outputs: int, hiddens: Iterable[int]) -> SideNetwork:
    """Dense layers with ReLU, from [rows, inputs] to [rows, outputs]."""
    config = {"conv_filters": [], "fcnet_hiddens": list(hiddens), "fcnet_activation": "relu"}
    return SideNetwork(name, SpaceLayout(spaces.Box(-1, 1, (inputs,))), outputs, config)


def initial_weights(layers: Iterable[Layer], rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Orthogonal weights and zero biases for these layers, by name."""
    weights = {}
    for one in layers:
        weights[one.weight] = one.gain * _orthogonal(one.shape, rng)
        weights[one.bias] = np.zeros(one.shape[0])
    return {name: np.ascontiguousarray(w, np.float32) for name, w in weights.items()}


def _which_are_images(observations: SpaceLayout, config: Config) -> list[bool]:
    if not config["conv_filters"]:
        return [False] * len(observations.leaves)
    usual = [bool(features.image_shape(leaf)) for leaf in observations.leaves]
    tiny = [bool(features.image_shape(leaf, 1)) for leaf in observations.leaves]
    if not any(tiny):
        raise ConfigError(
            f"'model.conv_filters' is set, but {observations.space} holds no image. "
            "An image is a Box with a channel axis, such as (84, 84, 3) or (4, 84, 84)."
        )
    return usual if any(usual) else tiny


def _orthogonal(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    rows, columns = shape[0], math.prod(shape[1:])
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diag(r))
    return (q if rows >= columns else q.T).reshape(shape)
