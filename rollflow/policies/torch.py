"""The base class of a user's PyTorch model."""

from collections.abc import Mapping
from typing import Any

from gymnasium import Space
from torch import nn

from rollflow.models.calls import flat_size

__all__ = ["TorchModel"]


class TorchModel(nn.Module):
    """A base for your own model.

    Define `forward(batch)`, which returns `(dist_inputs, state)`, and for a critic
    `value_function()`, which returns the values of the last `forward` with the shape [rows].
    `batch["obs"]` has the space's structure; `batch["obs_flat"]` is [rows, `obs_flat_size`].
    """

    def __init__(
        self,
        obs_space: Space,
        action_space: Space,
        num_outputs: int,
        model_config: Mapping[str, Any],
        name: str = "model",
    ) -> None:
        super().__init__()
        self.obs_space = obs_space
        self.action_space = action_space
        self.num_outputs = num_outputs
        self.model_config = model_config
        self.name = name
        self.obs_flat_size = flat_size(obs_space)
