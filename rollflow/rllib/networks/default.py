"""Rollflow's default network in the shape, and with the first weights, that RLlib's has."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rollflow.core.nests import Nest
from rollflow.core.settings import Config
from rollflow.envs.spaces import SpaceLayout
from rollflow.models import features
from rollflow.models.config import ModelConfig
from rollflow.models.layers import Layer, Trunk, Weights, layer
from rollflow.models.network import Network, resolve_model_config
from rollflow.models.recurrent_network import RecurrentNetwork
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor

_FILTERS_BY_SIDE = {
    84: [[16, 8, 4], [32, 4, 2], [256, 11, 1]],
    42: [[16, 4, 2], [32, 4, 2], [256, 11, 1]],
    10: [[16, 5, 2], [32, 5, 1]],
}


class _PaddedConv(Layer):
    """A convolution that first gives the images the border of TensorFlow's `same` padding."""

    border: list[int]

    def __call__(self, weights: Weights, x: Tensor) -> Tensor:
        width = max(self.border)
        rows, columns = (
            slice(width - total // 2, width + side + total - total // 2)
            for total, side in zip(self.border, x.shape[2:], strict=True)
        )
        return super().__call__(weights, ops.pad2d(x, width)[:, :, rows, columns])


class _PaddedTrunk(Trunk):
    """Pads the input of every convolution but the last."""

    def _conv(self, conv: Layer, sides: list[int], is_last: bool) -> tuple[Layer, list[int]]:
        if is_last:
            return conv, sides
        padded, kernel = _PaddedConv(*conv), conv.shape[2:]
        covered = ((math.ceil(side / conv.stride) - 1) * conv.stride - side for side in sides)
        padded.border = [max(gap + size, 0) for gap, size in zip(covered, kernel, strict=True)]
        return padded, [side + total for side, total in zip(sides, padded.border, strict=True)]


class _AsInRLlib(Network):
    """Has `hiddens` before each head, and dense weights whose rows have a fixed norm."""

    def __init__(self, *arguments: Any, hiddens: list[int], is_padded: bool) -> None:
        self._hiddens, self.trunk_class = hiddens, _PaddedTrunk if is_padded else Trunk
        super().__init__(*arguments)

    def _width_before_heads(self) -> int:
        widths = [super()._width_before_heads(), *self._hiddens]
        shapes = list(enumerate(zip(widths[1:], widths, strict=False)))
        self._streams = {
            head: [layer(f"{head}.stream.{depth}", shape) for depth, shape in shapes]
            for head in ("policy", "value")[: 1 + self.has_critic]
        }
        return widths[-1]

    def _layers(self) -> list[Layer]:
        return [*super()._layers(), *(one for each in self._streams.values() for one in each)]

    def initial_weights(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        weights = super().initial_weights(rng)
        for one in self._layers():
            if len(one.shape) == 2:
                norm = 0.01 if one in (self._policy_head, self._value_head) else 1.0
                drawn = rng.standard_normal(one.shape, np.float32)
                weights[one.weight] = norm * drawn / np.linalg.norm(drawn, axis=1, keepdims=True)
        return weights

    def _through(self, head: str, weights: Weights, hidden: Tensor) -> Tensor:
        for one in self._streams.get(head, ()):
            hidden = ops.relu(one(weights, hidden))
        return hidden

    def _outputs(self, weights: Weights, hidden: Tensor) -> Tensor:
        return super()._outputs(weights, self._through("policy", weights, hidden))

    def _values(self, weights: Weights, hidden: Tensor) -> Tensor:
        return super()._values(weights, self._through("value", weights, hidden))

    def bound_outputs(self, weights: Mapping[str, np.ndarray]) -> Callable[[Nest], np.ndarray]:
        if not self._hiddens:
            return super().bound_outputs(weights)
        return lambda obs: self._outputs(weights, self._trunks[0](weights, self._encoded(obs)))


class _WithMemory(_AsInRLlib, RecurrentNetwork):
    """The same, with a memory after the trunk."""


def layer_settings(ours: Config, theirs: Config, observations: SpaceLayout) -> tuple[Config, bool]:
    """Returns the settings of our network for RLlib's, and whether its convolutions are padded."""
    images = [
        s
        for leaf in observations.leaves
        if len(leaf.shape) == 3 and (s := features.image_shape(leaf, 1))
    ]
    filters = theirs["conv_filters"] or (_FILTERS_BY_SIDE.get(images[0][1]) if images else [])
    own, after = [] if images else theirs["fcnet_hiddens"], theirs["post_fcnet_hiddens"]
    has_memory = ours["use_lstm"] or ours["use_attention"]
    settings = {
        **ours,
        "conv_filters": filters if images else [],
        "fcnet_hiddens": [*own, *after] if filters is not None else after or "auto",
        "fcnet_activation": theirs["fcnet_activation" if own else "post_fcnet_activation"]
        or "linear",
        "vf_share_layers": theirs["vf_share_layers"] or has_memory,
    }
    return resolve_model_config(ModelConfig.read(settings), observations), bool(filters)


def default_network(
    ours: Config,
    theirs: Config,
    observations: SpaceLayout,
    actions: SpaceLayout,
    num_outputs: int,
    has_critic: bool = True,
    hiddens: Any = (),
) -> Network:
    """Returns the network for a model's settings, which are given in both forms."""
    settings, is_padded = layer_settings(ours, theirs, observations)
    kind = _WithMemory if ours["use_lstm"] or ours["use_attention"] else _AsInRLlib
    arguments = observations, actions, num_outputs, settings, has_critic, theirs["free_log_std"]
    return kind(*arguments, hiddens=list(hiddens), is_padded=is_padded)
