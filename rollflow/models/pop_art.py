"""PopArt (van Hasselt et al. 2016): values are learned in a scale that follows the returns."""

from collections.abc import Mapping

import numpy as np

from rollflow.models.layers import Weights
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor

GAIN, OFFSET = "pop_art.gain", "pop_art.offset"
MEAN, STD, MASS = "pop_art.mean", "pop_art.std", "pop_art.mass"
# The last layer is one of PopArt's own, so that it can be rescaled whatever the model is.
TRAINED = {GAIN: np.ones(1), OFFSET: np.zeros(1)}
UNTRAINED = {MEAN: np.zeros(1), STD: np.ones(1), MASS: np.zeros(1)}
_SMALLEST_STD_OVER_MEAN = 1e-4


def normalized(weights: Weights, outputs: Tensor) -> Tensor:
    """A model's values after Pop-Art's own last layer, in the normalised scale."""
    return weights[GAIN] * outputs + weights[OFFSET]


def in_returns(weights: Weights, outputs: Tensor) -> Tensor:
    """A model's values in units of return.

    They are 0 until there have been returns, or an untrained model's guesses would set the scale.
    """
    scaled = weights[STD] * normalized(weights, outputs) + weights[MEAN]
    return ops.to_float(weights[MASS] > 0) * scaled


def moved(
    weights: Mapping[str, np.ndarray], returns: np.ndarray, rate: float
) -> dict[str, np.ndarray]:
    """Moments that have moved towards `returns`, and a last layer with which no value changes.

    The first returns set the moments outright. So a task looks the same to the network in any unit
    of reward.
    """
    mean, std, mass = (weights[name].astype(np.float64) for name in (MEAN, STD, MASS))
    new_mass = mass + rate * (1 - mass)
    share, distance = rate / new_mass, returns.mean(dtype=np.float64) - mean
    variance = (1 - share) * (std**2 + share * distance**2) + share * returns.var(dtype=np.float64)
    # Returns that do not vary say nothing about scale.
    new_std = (
        np.maximum(np.sqrt(variance), _SMALLEST_STD_OVER_MEAN * abs(mean)) if variance > 0 else std
    )
    new = {MEAN: mean + share * distance, STD: new_std, MASS: new_mass}
    if mass > 0:
        new[GAIN] = weights[GAIN] * std / new_std
        new[OFFSET] = (weights[OFFSET] * std + mean - new[MEAN]) / new_std
    return {name: value.astype(np.float32) for name, value in new.items()}
