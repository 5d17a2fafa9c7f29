"""Learned noise on the dense layers of any model (Fortunato et al. 2018)."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollflow.core.errors import ConfigError
from rollflow.models.layers import Weights
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor

SIGMA = "noise."


class WeightNoise:
    """Factorised Gaussian noise for each layer that has a matrix `weight` and a `bias`.

    `shapes` has the model's weights by name. The deviations are weights too, named `noise.<name>`.
    """

    def __init__(self, shapes: Mapping[str, Any]) -> None:
        matrices = (n for n, w in shapes.items() if n.endswith(".weight") and len(w.shape) == 2)
        layers = (name.removesuffix(".weight") for name in matrices)
        self._layers = {n: shapes[f"{n}.weight"].shape for n in layers if f"{n}.bias" in shapes}
        self.names = [f"{layer}.{part}" for layer in self._layers for part in ("weight", "bias")]
        if not self.names:
            raise ConfigError("'noisy' needs a model with a dense layer that has a bias.")

    def initial_deviations(self, sigma0: float) -> dict[str, np.ndarray]:
        deviations = {}
        for layer, (outputs, inputs) in self._layers.items():
            sigma = sigma0 / math.sqrt(inputs)
            deviations[f"{SIGMA}{layer}.weight"] = np.full((outputs, inputs), sigma)
            deviations[f"{SIGMA}{layer}.bias"] = np.full(outputs, sigma)
        return deviations

    def draw(self, weights: Weights, rng: Any = None) -> dict[str, Tensor]:
        """Returns the layers' weights with new noise. `weights` has them and their deviations."""
        noisy = {}
        for layer in self._layers:
            weight, bias = f"{layer}.weight", f"{layer}.bias"
            of_inputs = _signed_root(ops.normal_like(weights[weight][0], rng))
            of_outputs = _signed_root(ops.normal_like(weights[bias], rng))
            noise = of_outputs[:, None] * of_inputs[None]
            noisy[weight] = weights[weight] + weights[SIGMA + weight] * noise
            noisy[bias] = weights[bias] + weights[SIGMA + bias] * of_outputs
        return noisy


def _signed_root(x: Tensor) -> Tensor:
    root = ops.sqrt(ops.abs(x))
    return ops.where(x < 0, -root, root)
