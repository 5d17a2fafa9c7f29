"""The gated Transformer-XL (Parisotto et al. 2020). Inputs are [sequences, steps, width]."""

import functools
from collections.abc import Sequence

import numpy as np

from rollflow.core.errors import ConfigError
from rollflow.core.settings import Config
from rollflow.models import features
from rollflow.models.layers import Weights, initial_weights, layer
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor


class Gate:
    """A GRU gate in place of a residual connection. It starts close to passing `x` through."""

    def __init__(self, name: str, width: int, bias: float) -> None:
        self._width, self._bias = width, bias
        self._of_y = layer(f"{name}.y", (3 * width, width), gain=1.0)
        self._of_x = layer(f"{name}.x", (2 * width, width), gain=1.0)
        self._of_reset = layer(f"{name}.reset", (width, width), gain=1.0)

    def initial_weights(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        weights = initial_weights([self._of_y, self._of_x, self._of_reset], rng)
        weights[self._of_x.bias][self._width :] = -self._bias
        return weights

    def __call__(self, weights: Weights, x: Tensor, y: Tensor) -> Tensor:
        y_reset, y_update, y_new = ops.split(self._of_y.on_last_axis(weights, y), 3)
        x_reset, x_update = ops.split(self._of_x.on_last_axis(weights, x), 2)
        reset, update = ops.sigmoid(y_reset + x_reset), ops.sigmoid(y_update + x_update)
        new = ops.tanh(y_new + self._of_reset.on_last_axis(weights, reset * x))
        return x + update * (new - x)


class _Block:
    def __init__(self, name: str, width: int, heads: int, gate_bias: float) -> None:
        self._name, self._width, self._heads = name, width, heads
        sizes = {"query": 1, "key_value": 2, "position": 1, "merge": 1, "mlp.0": 1, "mlp.1": 1}
        self._layers = {n: layer(f"{name}.{n}", (k * width, width), 1.0) for n, k in sizes.items()}
        self._gates = [Gate(f"{name}.gate.{index}", width, gate_bias) for index in range(2)]

    def initial_weights(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        weights = initial_weights(self._layers.values(), rng)
        for gate in self._gates:
            weights |= gate.initial_weights(rng)
        for name in ("content_bias", "position_bias", "norm.0.bias", "norm.1.bias"):
            weights[f"{self._name}.{name}"] = np.zeros(self._width, np.float32)
        for name in ("norm.0.weight", "norm.1.weight"):
            weights[f"{self._name}.{name}"] = np.ones(self._width, np.float32)
        return weights

    def __call__(self, weights: Weights, x: Tensor, known: Tensor, hidden: Tensor) -> Tensor:
        """`known` is the cache and then `x`. `hidden` says which of those each step cannot see."""
        attended = self._attend(weights, self._normalized(weights, 0, known), x.shape[1], hidden)
        x = self._gates[0](weights, x, ops.relu(attended))
        y = ops.relu(self._linear(weights, "mlp.0", self._normalized(weights, 1, x)))
        return self._gates[1](weights, x, ops.relu(self._linear(weights, "mlp.1", y)))

    def _attend(self, weights: Weights, known: Tensor, steps: int, hidden: Tensor) -> Tensor:
        remembered, size = known.shape[1] - steps, self._width // self._heads

        def by_head(x: Tensor, *axes: int) -> Tensor:
            return ops.transpose(ops.reshape(x, (*x.shape[:2], self._heads, size)), (0, 2, *axes))

        queries = self._linear(weights, "query", known[:, remembered:])
        keys, values = ops.split(self._linear(weights, "key_value", known), 2)
        distances = ops.constant(known, _sinusoids(remembered, self._width))
        u, w = (weights[f"{self._name}.{kind}_bias"] for kind in ("content", "position"))
        by_content = by_head(queries + u, 1, 3) @ by_head(keys, 3, 1)
        positions = self._linear(weights, "position", distances)
        by_distance = _shifted(by_head(queries + w, 1, 3) @ by_head(positions, 3, 1))
        scores = features.without((by_content + by_distance) / size**0.5, hidden)
        mixed = ops.exp(ops.log_softmax(scores)) @ by_head(values, 1, 3)
        joined = ops.reshape(ops.transpose(mixed, (0, 2, 1, 3)), (-1, steps, self._width))
        return self._linear(weights, "merge", joined)

    def _linear(self, weights: Weights, name: str, x: Tensor) -> Tensor:
        return self._layers[name].on_last_axis(weights, x)

    def _normalized(self, weights: Weights, index: int, x: Tensor) -> Tensor:
        centred = x - ops.sum_last(x)[..., None] / self._width
        spread = ops.sqrt(ops.sum_last(centred * centred)[..., None] / self._width + 1e-5)
        name = f"{self._name}.norm.{index}"
        return centred / spread * weights[f"{name}.weight"] + weights[f"{name}.bias"]


@functools.cache
def _sinusoids(farthest: int, width: int) -> np.ndarray:
    """[1, farthest + 1, width], for the distances from `farthest` down to 0."""
    angles = np.arange(farthest, -1, -1)[:, None] / 10_000 ** (np.arange(0, width, 2) / width)
    return np.hstack([np.sin(angles), np.cos(angles)])[None, :, :width].astype(np.float32)


def _shifted(by_distance: Tensor) -> Tensor:
    """Turns scores by relative distance into scores by position, by shifting row n right by n."""
    *outer, steps, window = by_distance.shape
    places = window + steps - 1
    flat = ops.reshape(ops.pad_last(by_distance, steps), (*outer, -1))
    return ops.reshape(flat[..., : steps * places], (*outer, steps, places))


class GatedTransformer:
    """A memory in which each step attends to itself and the `attention_memory` steps before it.

    Its state is each block's latest inputs, and which of those belong to this episode.
    """

    def __init__(self, name: str, inputs: int, config: Config) -> None:
        self.width, heads = config["attention_dim"], config["attention_num_heads"]
        if self.width % heads:
            raise ConfigError(
                f"'model.attention_dim' ({self.width}) must be a multiple of "
                f"'model.attention_num_heads' ({heads})."
            )
        self._remembered = config["attention_memory"]
        self._input = layer(f"{name}.input", (self.width, inputs), gain=1.0)
        self._blocks = [
            _Block(f"{name}.{index}", self.width, heads, config["attention_init_gru_gate_bias"])
            for index in range(config["attention_num_transformer_units"])
        ]
        self.state_shapes: list[tuple[int, ...]] = [(self._remembered,)]
        self.state_shapes += [(self._remembered, self.width)] * len(self._blocks)

    def initial_weights(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        weights = initial_weights([self._input], rng)
        for block in self._blocks:
            weights |= block.initial_weights(rng)
        return weights

    def __call__(
        self, weights: Weights, x: Tensor, state: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        x, steps = self._input.on_last_axis(weights, x), x.shape[1]
        real = 1 - ops.pad_last(1 - state[0], steps)
        ahead = ops.arange(x, self._remembered + steps)[None] - ops.arange(x, steps)[:, None]
        hidden = (real < 0.5)[:, None, None] | (ahead < 0) | (ahead > self._remembered)
        after = [real[:, steps:]]
        for block, cache in zip(self._blocks, state[1:], strict=True):
            known = ops.concat([cache, x], 1)
            after.append(known[:, steps:])
            x = block(weights, x, known, hidden)
        return x, after
