"""The default network, as a function of named weights.

Every backend runs this one definition, and so does NumPy when sampling, so weight names and
layouts cannot drift apart. Dense weights are [out, in]; convolutions are [out, in, height, width].
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rollflow.core.errors import ConfigError
from rollflow.core.nests import Nest
from rollflow.core.settings import Config
from rollflow.envs.spaces import SpaceLayout
from rollflow.policies import features, ops
from rollflow.policies.distributions import input_size
from rollflow.policies.ops import Tensor

Weights = Mapping[str, Tensor]

_NATURE_FILTERS = [(32, (8, 8), 4), (64, (4, 4), 2), (64, (3, 3), 1)]
_SMALLEST_NATURE_SIDE = 36
_SMALL_FILTERS = [(16, (3, 3), 1), (32, (3, 3), 2)]
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": ops.tanh,
    "relu": ops.relu,
    "elu": ops.elu,
    "silu": ops.silu,
    "swish": ops.silu,
    "linear": lambda x: x,
}


def resolve_model_config(model: Config, observations: SpaceLayout) -> dict[str, Any]:
    """`model`, with each `auto` replaced by what suits the observations."""
    sides = [min(shape[1:]) for shape in map(features.image_shape, observations.leaves) if shape]
    filters = model["conv_filters"]
    if filters in ("auto", None):
        small = sides and min(sides) < _SMALLEST_NATURE_SIDE
        filters = _SMALL_FILTERS if small else _NATURE_FILTERS if sides else []
    automatic = {
        "fcnet_hiddens": [512] if filters else [64, 64],
        "fcnet_activation": "relu" if filters else "tanh",
        "vf_share_layers": bool(filters),
    }
    chosen = {key: value for key, value in automatic.items() if model[key] == "auto"}
    return {**model, **chosen, "conv_filters": filters}


class _Layer(NamedTuple):
    weight: str
    bias: str
    shape: tuple[int, ...]
    gain: float
    stride: int = 1


def _layer(name: str, shape: tuple[int, ...], gain: float = 2**0.5, stride: int = 1) -> _Layer:
    return _Layer(f"{name}.weight", f"{name}.bias", shape, gain, stride)


class _Trunk:
    """Convolutions over each image, then dense layers over those and all the other leaves."""

    def __init__(self, name: str, leaves: list[Any], is_image: list[bool], config: Config) -> None:
        self._activation = _ACTIVATIONS[config["fcnet_activation"]]
        self._convs: dict[int, list[_Layer]] = {}
        self.width = 0
        for index, leaf in enumerate(leaves):
            if is_image[index]:
                self._add_convs(f"{name}.conv{len(self._convs)}", index, leaf, config)
            else:
                self.width += features.vector_size(leaf)
        self._dense = []
        for depth, width in enumerate(config["fcnet_hiddens"]):
            self._dense.append(_layer(f"{name}.hidden.{depth}", (width, self.width)))
            self.width = width
        self.layers = [layer for convs in self._convs.values() for layer in convs] + self._dense

    def _add_convs(self, name: str, index: int, leaf: Any, config: Config) -> None:
        channels, *sides = features.image_shape(leaf, 1) or ()
        self._convs[index] = []
        for depth, (out, kernel, stride) in enumerate(config["conv_filters"]):
            if any(size > side for size, side in zip(kernel, sides, strict=True)):
                raise ConfigError(
                    f"Layer {depth} of 'model.conv_filters' has a {kernel} kernel, but only "
                    f"{tuple(sides)} is left of images of shape {leaf.shape}. Use smaller kernels."
                )
            shape = (out, channels, *kernel)
            self._convs[index].append(_layer(f"{name}.{depth}", shape, stride=stride))
            channels = out
            sides = [(side - size) // stride + 1 for size, side in zip(kernel, sides, strict=True)]
        self.width += channels * math.prod(sides)

    def __call__(self, weights: Weights, inputs: list[Tensor]) -> Tensor:
        if self._convs:
            inputs = list(inputs)
        for index, convs in self._convs.items():
            x = inputs[index]
            for conv in convs:
                x = ops.relu(ops.conv2d(x, weights[conv.weight], weights[conv.bias], conv.stride))
            inputs[index] = ops.reshape(x, (x.shape[0], -1))
        x = ops.concat(inputs)
        for layer in self._dense:
            x = self._activation(ops.linear(x, weights[layer.weight], weights[layer.bias]))
        return x


class Network:
    """Maps observations to a distribution's inputs and a value.

    A Gaussian's log standard deviation is a weight of its own, not a function of the observation.
    """

    def __init__(
        self, observations: SpaceLayout, actions: SpaceLayout, num_outputs: int, config: Config
    ) -> None:
        self._observations = observations
        self._log_std_init = config["log_std_init"]
        is_image = _which_are_images(observations, config)
        self.has_images = any(is_image)
        self._encoders = [
            (features.as_image if image else features.as_vector, leaf)
            for image, leaf in zip(is_image, observations.leaves, strict=True)
        ]
        names = ["shared"] if config["vf_share_layers"] else ["policy", "value"]
        self._trunks = [_Trunk(name, observations.leaves, is_image, config) for name in names]
        self._slices: list[tuple[slice, slice | None]] = []
        outputs = self._num_stds = 0
        # What a user's distribution makes of its inputs is unknown, so the head gives them all.
        for leaf in () if config["custom_action_dist"] else actions.leaves:
            stds = input_size(leaf) // 2 if isinstance(leaf, spaces.Box) else 0
            of_head = slice(outputs, outputs + input_size(leaf) - stds)
            of_log_std = slice(self._num_stds, self._num_stds + stds) if stds else None
            self._slices.append((of_head, of_log_std))
            outputs, self._num_stds = of_head.stop, self._num_stds + stds
        width = self._trunks[0].width
        self._policy_head = _layer("policy.head", (num_outputs - self._num_stds, width), gain=0.01)
        self._value_head = _layer("value.head", (1, width), gain=1.0)

    def _layers(self) -> list[_Layer]:
        trunks = [layer for trunk in self._trunks for layer in trunk.layers]
        return [*trunks, self._policy_head, self._value_head]

    def num_weights(self) -> int:
        return sum(math.prod(layer.shape) for layer in self._layers())

    def initial_weights(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        weights = {}
        for layer in self._layers():
            weights[layer.weight] = layer.gain * _orthogonal(layer.shape, rng)
            weights[layer.bias] = np.zeros(layer.shape[0])
        if self._num_stds:
            weights["policy.log_std"] = np.full(self._num_stds, self._log_std_init)
        return {name: np.ascontiguousarray(w, np.float32) for name, w in weights.items()}

    def __call__(self, weights: Weights, obs: Nest) -> tuple[Tensor, Tensor]:
        inputs = self._encoded(obs)
        hidden = [trunk(weights, inputs) for trunk in self._trunks]
        return self._outputs(weights, hidden[0]), self._values(weights, hidden[-1])

    def outputs_alone(self, weights: Weights, obs: Nest) -> Tensor:
        return self._outputs(weights, self._trunks[0](weights, self._encoded(obs)))

    def values_alone(self, weights: Weights, obs: Nest) -> Tensor:
        return self._values(weights, self._trunks[-1](weights, self._encoded(obs)))

    def _encoded(self, obs: Nest) -> list[Tensor]:
        values = zip(self._encoders, self._observations.flatten(obs), strict=True)
        return [encode(leaf, value) for (encode, leaf), value in values]

    def _outputs(self, weights: Weights, hidden: Tensor) -> Tensor:
        head = self._policy_head
        outputs = ops.linear(hidden, weights[head.weight], weights[head.bias])
        return (
            self._with_log_stds(outputs, weights["policy.log_std"]) if self._num_stds else outputs
        )

    def _values(self, weights: Weights, hidden: Tensor) -> Tensor:
        head = self._value_head
        return ops.linear(hidden, weights[head.weight], weights[head.bias])[:, 0]

    def _with_log_stds(self, outputs: Tensor, log_std: Tensor) -> Tensor:
        parts = []
        for of_head, of_log_std in self._slices:
            parts.append(outputs[:, of_head])
            if of_log_std:
                parts.append(ops.repeat_rows(log_std[of_log_std], outputs.shape[0]))
        return ops.concat(parts)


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
