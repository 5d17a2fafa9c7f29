"""The base class of a user's PyTorch model."""

from collections.abc import Mapping
from typing import Any

from gymnasium import Space
from torch import nn

from rollflow.models.calls import flat_size

__all__ = ["TorchModel"]


class TorchModel(nn.Module):
    """A base for your own PyTorch model. Give the subclass as `model.custom_model`.

    The constructor gets the two spaces, the number of inputs that the action distribution takes,
    and the config's `model`. Its further parameters are filled from `model.custom_model_config`.

    Define `forward(batch)`, which returns `(dist_inputs, state)`. `dist_inputs` is
    `[rows, num_outputs]`, and `state` is `[]` without a memory. `batch["obs"]` has the space's
    structure, and `batch["obs_flat"]` is `[rows, obs_flat_size]`. For a critic, define
    `value_function()`, which returns the values of the last `forward` as `[rows]`.

    For a memory, define `get_initial_state()`, which returns a list of arrays for one sequence, and
    `forward(batch, state, seq_lens)`.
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
