"""The base class of a user's Keras model."""

import functools
from collections.abc import Mapping
from typing import Any

from gymnasium import Space

from rollflow.backends.tf2.models import PolicyModel
from rollflow.core.errors import ConfigError
from rollflow.models.calls import flat_size
from rollflow.tensors.ops import Tensor

__all__ = ["KerasModel"]


class KerasModel(PolicyModel):
    """A base for your own Keras model. Give the subclass as `model.custom_model`.

    The constructor gets the two spaces, the number of inputs that the action distribution takes,
    and the config's `model`. Its further parameters are filled from `model.custom_model_config`.

    Define `forward(batch)` in place of `call`, which returns `(dist_inputs, state)`. `dist_inputs`
    is `[rows, num_outputs]`, and `state` is `[]` without a memory. `batch["obs"]` has the space's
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
        super().__init__(name)
        # Round Keras, which would wrap a dictionary or a tuple to look for layers in it.
        self.__dict__.update(
            obs_space=obs_space, action_space=action_space, model_config=model_config
        )
        self.num_outputs = num_outputs
        self.obs_flat_size = flat_size(obs_space)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "call" in vars(cls):
            raise ConfigError(f"{cls.__name__} defines call. Name it forward(self, batch).")
        if (critic := vars(cls).get("value_function")) is not None:

            @functools.wraps(critic)
            def value_function(self: KerasModel) -> Tensor:
                return self.in_keras(lambda: critic(self))

            cls.value_function = value_function
