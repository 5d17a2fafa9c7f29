"""The default network, as a function of named weights.

Every backend runs this one definition, and so does NumPy when sampling, so weight names and
layouts cannot drift apart.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rollflow.core.errors import ConfigError
from rollflow.core.nests import Nest
from rollflow.core.settings import Config
from rollflow.distributions.composite import input_size
from rollflow.envs.global_state import ENV_STATE
from rollflow.envs.spaces import SpaceLayout
from rollflow.models import features
from rollflow.models.layers import (
    Encoding,
    Layer,
    Trunk,
    Weights,
    bound_dense,
    initial_weights,
    layer,
)
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor

_NATURE_FILTERS = [(32, (8, 8), 4), (64, (4, 4), 2), (64, (3, 3), 1)]
_SMALLEST_NATURE_SIDE = 36
_SMALL_FILTERS = [(16, (3, 3), 1), (32, (3, 3), 2)]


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


def for_a_critic_with_state(model: Config, space: Any) -> dict[str, Any]:
    """`model`, with a trunk for the policy that reads all of an observation but the state."""
    if model["vf_share_layers"] is True or ENV_STATE in (model["policy_obs"] or ()):
        raise ConfigError(
            "With 'critic_sees_state', the actor must not see the state. So leave out "
            f"'model.vf_share_layers', and {ENV_STATE!r} from 'model.policy_obs'."
        )
    own = model["policy_obs"] or [key for key in space.spaces if key != ENV_STATE]
    return {**model, "policy_obs": own, "vf_share_layers": False}


def _hidden_from_the_policy(observations: SpaceLayout, keys: Sequence[str] | None) -> list[int]:
    """The indices of the leaves that lie under none of the `keys`, if any are given."""
    known = list(observations.nest) if isinstance(observations.nest, dict) else []
    for key in keys or ():
        if key not in known:
            raise ConfigError(
                f"'model.policy_obs' names {key!r}, which is no key of {observations.space}."
            )
    return [i for i, path in enumerate(observations.paths) if keys and path[0] not in keys]


class Network:
    """Maps observations to a distribution's inputs and a value.

    With `free_log_std`, a Gaussian's log standard deviation is a weight of its own, and no
    function of the observation. Without a `critic`, the value is None.
    """

    trunk_class = Trunk

    def __init__(
        self,
        observations: SpaceLayout,
        actions: SpaceLayout,
        num_outputs: int,
        config: Config,
        critic: bool = True,
        free_log_std: bool = True,
    ) -> None:
        self.state_shapes: list[tuple[int, ...]] = []
        self._log_std_init = config["log_std_init"]
        self._activation = config["fcnet_activation"]
        self._encoded = Encoding(observations, config)
        is_image = self._encoded.is_image
        self.has_images = any(is_image)
        self.has_critic = critic
        names = ["shared"] if config["vf_share_layers"] else ["policy", "value"][: 1 + critic]
        unread = _hidden_from_the_policy(observations, config["policy_obs"])
        self._trunks = [
            self.trunk_class(
                name, observations.leaves, is_image, config, () if name == "value" else unread
            )
            for name in names
        ]
        self._slices: list[tuple[slice, slice | None]] = []
        outputs = self._num_stds = 0
        # What a user's distribution makes of its inputs is unknown, so the head gives them all.
        for leaf in actions.leaves if free_log_std and not config["custom_action_dist"] else ():
            stds = input_size(leaf) // 2 if isinstance(leaf, spaces.Box) else 0
            of_head = slice(outputs, outputs + input_size(leaf) - stds)
            of_log_std = slice(self._num_stds, self._num_stds + stds) if stds else None
            self._slices.append((of_head, of_log_std))
            outputs, self._num_stds = of_head.stop, self._num_stds + stds
        width = self._width_before_heads()
        self._policy_head = layer("policy.head", (num_outputs - self._num_stds, width), gain=0.01)
        self._value_head = layer("value.head", (1, width), gain=1.0)

    def _width_before_heads(self) -> int:
        return self._trunks[0].width

    def _layers(self) -> list[Layer]:
        heads = [self._policy_head, self._value_head][: 1 + self.has_critic]
        return [*(one for trunk in self._trunks for one in trunk.layers), *heads]

    def num_weights(self) -> int:
        return sum(math.prod(one.shape) for one in self._layers())

    def initial_weights(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        weights = initial_weights(self._layers(), rng)
        if self._num_stds:
            weights["policy.log_std"] = np.full(self._num_stds, self._log_std_init, np.float32)
        return weights

    def __call__(self, weights: Weights, obs: Nest) -> tuple[Tensor, Tensor]:
        inputs = self._encoded(obs)
        hidden = [trunk(weights, inputs) for trunk in self._trunks]
        return self._outputs(weights, hidden[0]), self._values(weights, hidden[-1])

    def run(
        self, weights: Weights, batch: Mapping[str, Any], state: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Returns the outputs, the values and the next state, which is empty without a memory."""
        return *self(weights, batch["obs"]), []

    def bound_outputs(self, weights: Mapping[str, np.ndarray]) -> Callable[[Nest], np.ndarray]:
        """Returns a NumPy function from observations to outputs, for each step. Not for images."""
        dense = bound_dense(self._trunks[0].layers, self._policy_head, self._activation, weights)

        def outputs(obs: Nest) -> np.ndarray:
            if not (self._encoded.is_identity and obs.dtype == np.float32):
                encoded = self._encoded(obs)
                obs = ops.concat([encoded[index] for index in self._trunks[0].read])
            return self._with_log_stds(weights, dense(obs))

        return outputs

    def values_alone(self, weights: Weights, obs: Nest) -> Tensor:
        return self._values(weights, self._trunks[-1](weights, self._encoded(obs)))

    def _outputs(self, weights: Weights, hidden: Tensor) -> Tensor:
        return self._with_log_stds(weights, self._policy_head(weights, hidden))

    def _values(self, weights: Weights, hidden: Tensor) -> Tensor:
        return self._value_head(weights, hidden)[:, 0] if self.has_critic else None

    def _with_log_stds(self, weights: Weights, outputs: Tensor) -> Tensor:
        if not self._num_stds:
            return outputs
        log_std, parts = weights["policy.log_std"], []
        for of_head, of_log_std in self._slices:
            parts.append(outputs[:, of_head])
            if of_log_std:
                parts.append(ops.repeat_rows(log_std[of_log_std], outputs.shape[0]))
        return ops.concat(parts)
