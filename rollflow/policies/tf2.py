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
