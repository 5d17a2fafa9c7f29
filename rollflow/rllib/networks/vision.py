"""`VisionNetwork`: the default convolutions, as a model to use inside one's own."""

from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from rollflow.backends.backend import load_backend
from rollflow.core.settings import Config
from rollflow.envs.spaces import SpaceLayout, as_gymnasium_space
from rollflow.models.config import ModelConfig
from rollflow.rllib.configs.defaults import MODEL_DEFAULTS
from rollflow.rllib.networks.base import ModelV2
from rollflow.rllib.networks.default import default_network
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor


class Vision(ModelV2):
    """Convolutions and a value. With no `num_outputs`, it gives as many as the last has filters."""

    def __init__(
        self, obs_space: Any, action_space: Any, num_outputs: Any, model_config: Config, name: str
    ) -> None:
        settings = {**MODEL_DEFAULTS, **model_config, "free_log_std": False}
        self._gives_features = not num_outputs or settings["no_final_linear"]
        num_outputs = num_outputs or (settings["conv_filters"] or [[256]])[-1][0]
        super().__init__(obs_space, action_space, num_outputs, model_config, name)
        layouts = SpaceLayout(as_gymnasium_space(obs_space)), SpaceLayout(Discrete(num_outputs))
        network = default_network(ModelConfig.read({}), settings, *layouts, num_outputs)
        weights = network.initial_weights(np.random.default_rng(np.random.randint(2**31)))
        if self._gives_features:
            weights["policy.head.weight"] *= 100
        self.layers = load_backend(self.framework).DefaultModel(network, weights)

    def forward(self, input_dict: Any, state: list[Any], seq_lens: Any) -> tuple[Tensor, list[Any]]:
        outputs, _ = self.layers({"obs": input_dict["obs"]})
        return ops.relu(outputs) if self._gives_features else outputs, state

    def value_function(self) -> Tensor:
        """Returns the values of its latest call."""
        return self.layers.value_function()
