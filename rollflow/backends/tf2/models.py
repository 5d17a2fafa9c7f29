"""Keras models: their common base, the default one, and an adapter for any other."""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rollflow.backends.tf2 import compat, devices
from rollflow.backends.tf2.naming import NamedWeight, name_weights, refuse_untracked_variables
from rollflow.core.errors import ConfigError, describe
from rollflow.envs.spaces import SpaceLayout
from rollflow.learning.placement import Placement
from rollflow.learning.update_rules import FlatLayout
from rollflow.models.calls import ModelCalls
from rollflow.models.network import Network


class PolicyModel(keras.Model):
    """A Keras model that is called as `model(batch)`, and knows whether it is being trained."""

    def __init__(self, name: str = "model") -> None:
        super().__init__(name=name)
        self._training = False
        self._calls: ModelCalls | None = None
        self._calling: Any = None
        self._added: dict[str, keras.Variable] = {}
        self.built = True  # Its layers make their weights when they are first called.

    def forward(self, batch: Mapping[str, Any]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        raise ConfigError(f"{type(self).__name__} must define forward(batch).")

    def __call__(self, *arguments: Any) -> Any:
        if self._calls is None:
            return self.forward(*arguments)
        given = self._calls.before(self, arguments)
        return self._calls.after(self, given, self.in_keras(lambda: self.forward(*given)))

    def in_keras(self, function: Callable[[], Any]) -> Any:
        """Calls `function` inside a Keras call, from which layers learn whether they are training.

        The batch bypasses Keras, which would read and convert all of its columns.
        """
        outcome: dict[str, Any] = {}

        def run() -> None:
            try:
                outcome["result"] = function()
            except Exception as error:  # Keras would replace it with one about this call.
                outcome["error"] = error

        self.__dict__["_calling"] = run
        super().__call__(tf.zeros(()), training=self._training)
        if "error" in outcome:
            raise outcome.pop("error")
        return outcome["result"]

    def call(self, nothing: tf.Tensor, training: bool = False) -> tf.Tensor:
        self._calling()
        return nothing

    @property
    def losses(self) -> list[tf.Tensor]:
        """Its layers' regularisers and added losses. A loss that reads them adds them itself."""
        self.__dict__["_training_read_losses"] = True
        return super().losses

    def with_regularizers(self, objective: Callable[[], Any]) -> tuple[Any, dict[str, Any]]:
        """Runs a loss and adds the layers' own losses, unless it has read them itself."""
        self.__dict__["_training_read_losses"] = False
        loss, statistics = objective()
        if self._training_read_losses or not (terms := self.losses):
            return loss, statistics
        penalty = tf.add_n([tf.cast(tf.reduce_sum(term), tf.float32) for term in terms])
        total = {"total_loss": loss + penalty, "regularization_loss": penalty}
        return loss + penalty, statistics | total

    @property
    def added_by_name(self) -> dict[str, keras.Variable]:
        """The variables that `add_named` added, by name."""
        return self._added

    def named_weights(self) -> dict[str, NamedWeight]:
        """Returns every weight under the name that it has in `get_weights`."""
        added = {id(variable) for variable in self._added.values()}
        own = {n: w for n, w in self._own_weights().items() if id(w.variable) not in added}
        return own | {name: NamedWeight(variable) for name, variable in self._added.items()}

    def _own_weights(self) -> dict[str, NamedWeight]:
        return name_weights(self)

    def add_named(self, variables: Mapping[str, keras.Variable]) -> None:
        """Adds variables that keep exactly these names."""
        compat.allow_new_variables(self)
        self._added.update(variables)

    def on_assigned(self, weights: Mapping[str, np.ndarray]) -> None:
        """Called with the values that some or all of the variables have just been given."""


class _Adapter(PolicyModel):
    """Any Keras model from flat observations to `dist_inputs`, or to those and values."""

    def __init__(self, inner: keras.Layer) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, batch: Mapping[str, Any]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        outputs = self.inner(batch["obs_flat"])
        if tf.is_tensor(outputs):
            return outputs, []
        if not isinstance(outputs, list | tuple) or len(outputs) != 2:
            raise ConfigError(
                f"{type(self.inner).__name__} must give dist_inputs, or (dist_inputs, values), "
                f"not a {type(outputs).__name__} of {len(outputs)}."
            )
        inputs, values = outputs
        self.__dict__["value_function"] = lambda: (
            values[:, 0] if values.shape[1:] == (1,) else values
        )
        return inputs, []

    def _own_weights(self) -> dict[str, NamedWeight]:
        return name_weights(self.inner)


class WatchedVariable(keras.Variable):
    """A variable that drops its NumPy copy when it is assigned."""

    copies: dict[str, np.ndarray] = {}  # noqa: RUF012

    def assign(self, value: Any) -> Any:
        self.copies.pop(self.name, None)
        return super().assign(value)


class DefaultModel(PolicyModel):
    """Holds the weights of a `Network`. `model.by_name` has each variable."""

    by_name = PolicyModel.added_by_name

    def __init__(self, network: Network, weights: Mapping[str, np.ndarray]) -> None:
        super().__init__()
        self.__dict__.update(network=network, _arrays={})
        self.add_named({name: WatchedVariable(w, name=name) for name, w in weights.items()})

    def add_named(self, variables: Mapping[str, keras.Variable]) -> None:
        super().add_named(variables)
        for variable in variables.values():
            variable.copies = self._arrays
        self.__dict__["_layout"] = FlatLayout({n: v.shape for n, v in self.by_name.items()})
        self.__dict__["_assign_flat"] = self._traced_assignment()

    def arrays(self) -> dict[str, np.ndarray]:
        """Returns NumPy copies of the weights, to sample with."""
        if len(self._arrays) < len(self.by_name):
            missing = self.by_name.keys() - self._arrays.keys()
            self._arrays.update({name: self.by_name[name].numpy() for name in missing})
        return self._arrays

    def on_assigned(self, weights: Mapping[str, np.ndarray]) -> None:
        self._arrays.update(weights)

    def assign_all(self, weights: Mapping[str, np.ndarray]) -> None:
        """Assigns all variables in one call. A call each would cost milliseconds a fragment."""
        flat = self._layout.join({name: weights[name] for name in self._layout.shapes}, "weights")
        self._assign_flat(tf.constant(flat))
        self.on_assigned(self._layout.split(flat))

    def _traced_assignment(self) -> Any:
        def assign(flat: tf.Tensor) -> None:
            parts = zip(self.by_name.values(), tf.split(flat, self._layout.sizes), strict=True)
            for variable, part in parts:
                variable.value.assign(tf.reshape(part, variable.shape))

        flat = tf.TensorSpec([self._layout.size], tf.float32)
        return tf.function(assign, autograph=False).get_concrete_function(flat)

    def _own_weights(self) -> dict[str, NamedWeight]:
        return {}

    def in_keras(self, function: Callable[[], Any]) -> Any:
        return function()  # It has no layers.

    def acts_in_numpy(self) -> bool:
        return not self.network.has_images

    def get_initial_state(self) -> list[np.ndarray]:
        return [np.zeros(shape, np.float32) for shape in self.network.state_shapes]

    def forward(
        self, batch: Mapping[str, Any], state: Any = (), seq_lens: Any = None
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        weights = {name: tf.convert_to_tensor(v) for name, v in self.by_name.items()}
        outputs, self.__dict__["_values"], state = self.network.run(weights, batch, state)
        return outputs, state

    def value_function(self) -> tf.Tensor:
        return self._values


def make_model(make: Callable[[], Any], observations: SpaceLayout, placement: Placement) -> Any:
    device = devices.for_towers(placement)[0]
    with tf.device(device):
        model = make()
    if not isinstance(model, keras.Layer):
        raise ConfigError(
            f"With framework='tf2', a model must be a Keras model, not {describe(model)}."
        )
    refuse_untracked_variables(model)
    if not isinstance(model, PolicyModel):
        model = _Adapter(model)
    model.__dict__.update(_calls=ModelCalls(observations, model.forward), home=device)
    return model
