"""How observations become a network's inputs, and how a mask limits its outputs."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from rollflow.core.errors import ConfigError
from rollflow.core.nests import Nest, leaves
from rollflow.distributions.composite import input_size
from rollflow.envs.spaces import ACTION_MASK, SpaceLayout, has_action_mask
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor

_SMALLEST_IMAGE_SIDE = 7
# Finite, so that an illegal action's probability times its logarithm is 0 and not NaN.
_ILLEGAL_LOGIT = -1e9


def image_shape(leaf: Any, smallest_side: int = _SMALLEST_IMAGE_SIDE) -> tuple[int, ...] | None:
    """(channels, height, width) if the space holds images, whichever way it stores them."""
    if not isinstance(leaf, spaces.Box):
        return None
    shape = leaf.shape
    if len(shape) == 2 and leaf.dtype == np.uint8:
        shape = (1, *shape)
    elif len(shape) == 3 and _channels_come_last(shape):
        shape = (shape[2], shape[0], shape[1])
    elif len(shape) == 4:  # A stack of colour frames.
        shape = (shape[0] * shape[3], shape[1], shape[2])
    return shape if len(shape) == 3 and min(shape[1:]) >= smallest_side else None


def _channels_come_last(shape: tuple[int, ...]) -> bool:
    if (shape[0] == shape[1]) != (shape[1] == shape[2]):
        return shape[0] == shape[1]
    return shape[2] <= shape[0]


def as_image(leaf: Any, value: Tensor) -> Tensor:
    """Floats of shape [rows, channels, height, width]."""
    if len(leaf.shape) == 4:
        value = ops.transpose(value, (0, 1, 4, 2, 3))
    elif len(leaf.shape) == 3 and _channels_come_last(leaf.shape):
        value = ops.transpose(value, (0, 3, 1, 2))
    return _scaled(leaf, ops.reshape(value, (-1, *(image_shape(leaf, 1) or ()))))


def _scaled(leaf: Any, value: Tensor) -> Tensor:
    """Converts to floats, and scales pixels to [0, 1]."""
    value = ops.to_float(value)
    if leaf.dtype == np.uint8 and image_shape(leaf):
        return value * (1 / max(int(leaf.high.max()), 1))
    return value


def vector_size(leaf: Any) -> int:
    """How many numbers `as_vector` makes of one value of this space."""
    categorical = isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete)
    return input_size(leaf) if categorical else math.prod(leaf.shape)


def as_vector(leaf: Any, value: Tensor) -> Tensor:
    """Floats of shape [rows, vector_size]. Categories are one-hot."""
    if isinstance(leaf, spaces.Discrete):
        return ops.one_hot(ops.to_int(value) - int(leaf.start), int(leaf.n))
    if len(value.shape) != 2:
        value = ops.reshape(value, (value.shape[0], -1))
    if not isinstance(leaf, spaces.MultiDiscrete):
        return _scaled(leaf, value)
    if (leaf.nvec == (n := leaf.nvec.flat[0])).all() and not leaf.start.any():
        return ops.reshape(ops.one_hot(ops.to_int(value), int(n)), (value.shape[0], -1))
    categories = enumerate(zip(leaf.nvec.ravel(), leaf.start.ravel(), strict=True))
    value = ops.to_int(value)
    return ops.concat([ops.one_hot(value[:, i] - int(s), int(n)) for i, (n, s) in categories])


def flat_observations(layout: SpaceLayout, obs: Nest) -> Tensor:
    """All the leaves as one float tensor of shape [rows, size]."""
    pairs = zip(layout.leaves, layout.flatten(obs), strict=True)
    return ops.concat([as_vector(leaf, value) for leaf, value in pairs])


def check_action_mask(observations: SpaceLayout, actions: SpaceLayout, choices: int) -> None:
    """Refuses an `action_mask` that does not have one entry per choice of the action space."""
    if not has_action_mask(observations.space):
        return
    if not all(isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete) for leaf in actions.leaves):
        raise ConfigError(
            f"An 'action_mask' needs Discrete or MultiDiscrete actions, not {actions.space}."
        )
    size = sum(math.prod(leaf.shape) for leaf in leaves(observations.nest[ACTION_MASK]))
    if size != choices:
        raise ConfigError(
            f"The 'action_mask' has {size} entries, but {actions.space} has {choices} choices."
        )


def masked_logits(logits: Tensor, obs: Nest) -> Tensor:
    """The logits, with a very low number for each action that the observation's mask forbids."""
    parts = [ops.reshape(part, (part.shape[0], -1)) for part in leaves(obs[ACTION_MASK])]
    allowed = ops.concat([ops.to_float(part) for part in parts])
    # In the dual mode, the twin's outputs follow the policy's own.
    if (beyond := logits.shape[1] - allowed.shape[1]) > 0:
        allowed = 1 - ops.pad_last(1 - allowed, beyond)
    return ops.where(allowed > 0, logits, _ILLEGAL_LOGIT)


def is_legal(masked: Tensor) -> Tensor:
    """Which of these logits `masked_logits` left alone."""
    return masked > _ILLEGAL_LOGIT


def without(logits: Tensor, ruled_out: Tensor) -> Tensor:
    """The logits, with a very low number where `ruled_out` is true."""
    return ops.where(ruled_out, _ILLEGAL_LOGIT, logits)


def choice_sizes(actions: SpaceLayout) -> list[int]:
    """How many options each choice of a categorical action space has."""
    each = (np.ravel(leaf.nvec if hasattr(leaf, "nvec") else leaf.n) for leaf in actions.leaves)
    return np.hstack([*each]).tolist()


def check_something_is_legal(logits: np.ndarray, actions: SpaceLayout) -> None:
    """Raises if a categorical choice has no legal option."""
    sizes = choice_sizes(actions)
    best = np.maximum.reduceat(logits[:, : sum(sizes)], np.cumsum([0, *sizes[:-1]]), axis=1)
    if (best <= _ILLEGAL_LOGIT).any():
        raise ValueError("The environment gave an 'action_mask' that allows no action.")
