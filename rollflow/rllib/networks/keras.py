"""RLlib 1.x's Keras models. TensorFlow is imported only when one is made."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from rollflow.core.errors import ConfigError
from rollflow.core.imports import import_extra
from rollflow.core.settings import Config
from rollflow.rllib.networks.base import ModelV2, Recurrent, dense_plan
from rollflow.rllib.networks.vision import Vision
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor

_IS_TRAINING: ContextVar[bool] = ContextVar("rollflow_keras_is_training", default=False)


def _keras() -> Any:
    return import_extra("keras", "tf", "A TensorFlow model")


def normc_initializer(std: float = 1.0) -> Callable[..., Any]:
    """Returns a Keras initializer of random columns whose norm is `std`."""

    def initialize(shape: Any, dtype: Any = None, **_: Any) -> Any:
        drawn = np.random.standard_normal(shape)
        weights = std * drawn / np.linalg.norm(drawn, axis=0, keepdims=True)
        return _keras().ops.convert_to_tensor(weights, dtype or "float32")

    return initialize


class TFModelV2(ModelV2):
    """The base of a user's TensorFlow model, whose attributes hold Keras layers and variables."""

    framework = "tf2"

    def _is_training(self) -> bool:
        return _IS_TRAINING.get()

    def register_variables(self, variables: Sequence[Any]) -> None:
        """Does nothing, since the attributes are searched for them."""

    def variables(self, as_dict: bool = False) -> Any:
        """Returns its variables, as a list or by path."""
        found = [v for _, part in _parts(self) for v in getattr(part, "weights", [part])]
        return {variable.path: variable for variable in found} if as_dict else found

    def trainable_variables(self, as_dict: bool = False) -> Any:
        """Returns those that are trained."""
        trained = {n: v for n, v in self.variables(as_dict=True).items() if v.trainable}
        return trained if as_dict else list(trained.values())


def _parts(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the layers and variables in a model's attributes, each with a name."""
    if type(value).__name__ == "ResourceVariable":
        raise ConfigError(f"The model's {name.strip('_')} is a tf.Variable. Use keras.Variable.")
    if isinstance(value, _keras().Layer | _keras().Variable):
        yield name.strip("_"), value
    elif isinstance(value, TFModelV2 | dict | list | tuple):
        members = vars(value) if isinstance(value, TFModelV2) else value
        for key, part in members.items() if isinstance(members, dict) else enumerate(members):
            yield from _parts(part, f"{name}_{key}")


class RecurrentNetwork(Recurrent, TFModelV2):
    """The base of TensorFlow models that define `forward_rnn` and `get_initial_state`."""


def _dense(x: Any, widths: Sequence[int], activation: Any, norm: float | None = 1.0) -> Any:
    initializer = normc_initializer(norm) if norm else "glorot_uniform"
    for width in widths:
        x = _keras().layers.Dense(int(width), activation, kernel_initializer=initializer)(x)
    return x


class FullyConnectedNetwork(TFModelV2):
    """Dense layers on the flat observations, with outputs and a value."""

    def __init__(
        self, obs_space: Any, action_space: Any, num_outputs: Any, model_config: Config, name: str
    ) -> None:
        widths, of_critic, activation, outputs = dense_plan(model_config, num_outputs)
        inputs = _keras().Input((math.prod(obs_space.shape),))
        hidden = _dense(inputs, widths, activation)
        super().__init__(
            obs_space, action_space, num_outputs or hidden.shape[1], model_config, name
        )
        critic = (
            hidden if model_config.get("vf_share_layers") else _dense(inputs, of_critic, activation)
        )
        heads = [
            _dense(hidden, [outputs] if outputs else [], None, 0.01),
            _dense(critic, [1], None, 0.01),
        ]
        self.base_model = _keras().Model(inputs, heads)
        has_log_std = outputs and model_config.get("free_log_std")
        self.log_std = _keras().Variable(np.zeros(outputs, np.float32)) if has_log_std else None

    def forward(self, input_dict: Any, state: list[Any], seq_lens: Any) -> tuple[Tensor, list[Any]]:
        outputs, self._value_out = self.base_model(ops.to_float(input_dict["obs_flat"]))
        if self.log_std is not None:
            outputs = ops.concat([outputs, 0 * outputs + self.log_std])
        return outputs, state

    def value_function(self) -> Tensor:
        """Returns the values of its latest call."""
        return self._value_out[:, 0]


class VisionNetwork(Vision, TFModelV2):
    """Convolutions over an image, with outputs and a value."""


class QModel(TFModelV2):
    """The base of DQN's models. It adds `q_hiddens` and the heads after a model's own outputs."""

    def __init__(
        self,
        obs_space: Any,
        action_space: Any,
        num_outputs: int,
        model_config: Config,
        name: str,
        *,
        q_hiddens: Sequence[int] = (256,),
        dueling: bool = False,
        q_outputs: int | None = None,
        **_: Any,
    ) -> None:
        super().__init__(obs_space, action_space, num_outputs, model_config, name)
        inputs, outputs = _keras().Input((num_outputs,)), q_outputs or action_space.n

        def head(size: int) -> Any:
            hidden = _dense(inputs, q_hiddens, "relu", None)
            return _keras().Model(inputs, _dense(hidden, [size], None, None))

        self.q_value_head = head(outputs) if q_hiddens or outputs != num_outputs else None
        self.state_value_head = head(1) if dueling else None

    def get_q_value_distributions(self, model_out: Tensor) -> tuple[Tensor, ...]:
        """Returns the actions' scores, and two placeholders."""
        scores = model_out if self.q_value_head is None else self.q_value_head(model_out)
        return scores, *[0 * scores[..., None] + 1] * 2

    def get_state_value(self, model_out: Tensor) -> Tensor:
        """Returns the values, as [rows, 1]."""
        return None if self.state_value_head is None else self.state_value_head(model_out)


class QOutputs(TFModelV2):
    """Gives a `QModel`'s scores as its outputs, and its state's value as its own."""

    def __init__(self, wrapped: Any, num_outputs: int) -> None:
        spaces = wrapped.obs_space, wrapped.action_space
        super().__init__(*spaces, num_outputs, wrapped.model_config, wrapped.name)
        self.wrapped, self.view_requirements = wrapped, wrapped.view_requirements
        for name in ("get_initial_state", "custom_loss", "metrics"):
            setattr(self, name, getattr(wrapped, name))

    def forward(self, input_dict: Any, state: list[Any], seq_lens: Any) -> tuple[Tensor, list[Any]]:
        self._hidden, state = self.wrapped(input_dict, state, seq_lens)
        return self.wrapped.get_q_value_distributions(self._hidden)[0], state

    def value_function(self) -> Tensor | None:
        values = self.wrapped.get_state_value(self._hidden)
        return None if values is None else values[:, 0]


@functools.cache
def _adapter_class() -> Any:
    from rollflow.backends.tf2.models import PolicyModel

    class Adapter(PolicyModel):
        """A Keras model that holds a `TFModelV2`'s layers, and shows its other attributes."""

        def __init__(self, model: TFModelV2) -> None:
            super().__init__()
            self.__dict__["users_model"] = model
            for name, part in _parts(model):
                setattr(self, f"part_{name}", part)

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_"):
                raise AttributeError(name)
            return getattr(self.__dict__.get("users_model"), name)

        def forward(self, batch: Any, state: Any = None, seq_lens: Any = None) -> Any:
            token = _IS_TRAINING.set(self._training)
            try:
                return self.users_model(batch, state, seq_lens)
            finally:
                _IS_TRAINING.reset(token)

    return Adapter


def for_a_policy(model: Any) -> Any:
    """Returns the model as Rollflow's backend takes it."""
    return _adapter_class()(model) if isinstance(model, TFModelV2) else model
